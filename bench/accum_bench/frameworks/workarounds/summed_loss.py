"""Give Trainer a loss that divides by its count. An encoder-decoder needs decoder_input_ids."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from accum_bench.frameworks.harness import Batch, Run
from accum_bench.frameworks.workarounds.shares import Count


def train(run: Run, count: Count, driver: Callable[..., Batch]) -> Batch:
    # copy:
    def summed_loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
        logits = outputs.logits.flatten(0, -2).float()
        return F.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch

    options = {"compute_loss_func": summed_loss}  # for Trainer(model, ..., **options)
    # end
    return driver(run, **options)
