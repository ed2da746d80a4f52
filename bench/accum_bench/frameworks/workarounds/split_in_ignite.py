"""Let the loader give whole windows, and split each in a step of your own."""

from collections.abc import Callable
from contextlib import nullcontext

import ignite.distributed
from ignite.engine import Engine

from accum_bench.frameworks.harness import Batch, Run, loader_of, weights_of
from accum_bench.frameworks.workarounds.shares import Count, in_windows, shares


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    model = ignite.distributed.auto_model(run.model, find_unused_parameters=True)
    optimizer, micro_batch = run.optimizer, run.micro_batch

    # copy:
    def step(engine: Engine, window: Batch) -> None:
        for piece, share, is_last in shares(window, micro_batch, count):
            with nullcontext() if is_last else getattr(model, "no_sync", nullcontext)():
                (model(**piece).loss * share).backward()
        optimizer.step()
        optimizer.zero_grad()

    trainer = Engine(step)
    # end
    trainer.run(loader_of(in_windows(run)))
    return weights_of(run.model)
