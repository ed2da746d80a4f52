from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._batches.packing import rows_of
from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult


def loss_scaled(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
    sync_each: bool = False,
) -> WindowResult:
    """Multiplies each micro-batch's mean loss by its share of the window's rows.

    It equals the full batch when every row has the same count, also with a short last micro-batch.

    Args:
        model, micro_batches, objective, scaler, group, sync_each: As for `token_normalized`.

    Returns:
        A `WindowResult` with the window's true mean loss.

    Raises:
        ValueError, TypeError, NotImplementedError: As for `token_normalized`.
    """
    window = Window(model, micro_batches, objective, scaler, group, sync_each=sync_each)
    global_rows = window.global_rows()
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            local_mean = mean_loss(window.forward(batch), window.counts(batch))
            # The shares add up to 1 over all ranks, and DDP averages: × ranks makes that a sum.
            window.backward(local_mean * rows_of(batch) / global_rows * window.ranks.size)
    return window.result()
