"""Set the batch size to a whole window and gradient_accumulation_steps to 1, and split it here.

It is for transformers 4, which make_exact refuses. On several ranks, Trainer still fills a short
last window with other rows.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from accum_bench.frameworks.harness import Batch, Run
from accum_bench.frameworks.workarounds.shares import Count, in_windows, shares


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    micro_batch = run.micro_batch

    # copy:
    class ExactTrainer(Trainer):
        def training_step(self, model: Any, window: Batch, *_: Any, **__: Any) -> Tensor:
            model.train()
            losses = []
            for piece, share, is_last in shares(self._prepare_inputs(window), micro_batch, count):
                with nullcontext() if is_last else self.accelerator.no_sync(model):
                    loss = model(**piece).loss * share
                    self.accelerator.backward(loss)
                losses.append(loss.detach())
            return torch.stack(losses).nansum()

    # end
    return driver(in_windows(run), kind=ExactTrainer)
