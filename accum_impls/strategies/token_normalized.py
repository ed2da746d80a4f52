from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult


def token_normalized(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
    sync_each: bool = False,
) -> WindowResult:
    """Each micro-batch's sum ÷ the count of the whole window on all ranks.

    Equals the full batch whenever the loss adds up over rows, however the rows are split.
    """
    window = Window(
        model, micro_batches, objective, scaler, group, sync_each=sync_each, may_recut=True
    )
    global_counts = window.global_counts()
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            share = mean_loss(window.forward(batch), global_counts)
            # The shares add up to the mean, and DDP averages: × ranks makes that a sum.
            window.backward(share * window.ranks.size)
    return window.result()
