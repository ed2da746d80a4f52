"""Let the loader give whole windows, split each here, and set the boundary yourself."""

from collections.abc import Callable

from accum_bench.frameworks.harness import Batch, Run, loader_of
from accum_bench.frameworks.with_deepspeed import finish, start
from accum_bench.frameworks.workarounds.shares import Count, in_windows, shares


def train(run: Run, count: Count, driver: Callable[..., Batch], stage: int) -> Batch:
    engine, loader, micro_batch = start(run, stage), loader_of(in_windows(run)), run.micro_batch
    # copy:
    for window in loader:
        for piece, share, is_last in shares(window, micro_batch, count):
            engine.set_gradient_accumulation_boundary(is_last)
            engine.backward(engine(**piece).loss * share, scale_wrt_gas=False)
            engine.step()
    # end
    return finish(engine)
