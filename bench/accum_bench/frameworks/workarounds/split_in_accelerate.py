"""Leave gradient_accumulation_steps at 1, and split each window here.

Shard the loader with DistributedSampler, since prepare() would fill a short window with other rows.
"""

from collections.abc import Callable
from contextlib import nullcontext

from accum_bench.frameworks.harness import Batch, Run, loader_of, weights_of
from accum_bench.frameworks.with_accelerate import start
from accum_bench.frameworks.workarounds.shares import Count, in_windows, shares


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    accelerator, micro_batch = start(1), run.micro_batch
    model, optimizer = accelerator.prepare(run.model, run.optimizer)
    loader = loader_of(in_windows(run))
    # copy:
    for window in loader:
        for piece, share, is_last in shares(window, micro_batch, count):
            with nullcontext() if is_last else accelerator.no_sync(model):
                accelerator.backward(model(**piece).loss * share)
        optimizer.step()
        optimizer.zero_grad()
    # end
    return weights_of(run.model)
