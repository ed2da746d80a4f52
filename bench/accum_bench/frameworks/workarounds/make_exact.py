"""Add one line after making the Trainer, or the Accelerator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import accum_impls
from accum_bench.frameworks.harness import Batch, Run
from accum_bench.frameworks.workarounds.shares import Count


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    def mend(trainer: Any) -> None:
        # copy:
        accum_impls.make_exact(trainer)
        # end

    return driver(replace(run, before_training=mend))
