"""Before making the trainer, tell it that the loss shifts its labels."""

from collections.abc import Callable

from accum_bench.frameworks.harness import Batch, Run
from accum_bench.frameworks.workarounds.shares import Count


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    model = run.model
    # copy:
    model.loss_type = "ForCausalLM"
    # end
    return driver(run)
