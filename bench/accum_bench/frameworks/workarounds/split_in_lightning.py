"""Let the loader give whole windows, leave accumulate_grad_batches at 1, and split here."""

from collections.abc import Callable
from contextlib import nullcontext

from accum_bench.frameworks.harness import Batch, Run
from accum_bench.frameworks.with_lightning import Module
from accum_bench.frameworks.workarounds.shares import Count, in_windows, shares


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    micro_batch = run.micro_batch

    # copy:
    class ExactModule(Module):  # your LightningModule
        automatic_optimization = False

        def training_step(self, window: Batch) -> None:
            no_sync = getattr(self.trainer.strategy, "block_backward_sync", nullcontext)
            for piece, share, is_last in shares(window, micro_batch, count):
                with nullcontext() if is_last else no_sync():
                    self.manual_backward(self.model(**piece).loss * share)
            self.optimizers().step()
            self.optimizers().zero_grad()

    # end
    return driver(in_windows(run), kind=ExactModule)
