from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult


def no_sync(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
) -> WindowResult:
    """Divides each micro-batch's mean loss by k, and syncs the gradients after the last one only.

    It gives the gradient of `naive` for a k-th of the traffic. So it equals the full batch only
    when all micro-batches have the same count.

    Args:
        model, micro_batches, objective, scaler, group: As for `token_normalized`.

    Returns:
        A `WindowResult` with the window's true mean loss.

    Raises:
        ValueError, TypeError, NotImplementedError: As for `token_normalized`.
    """
    window = Window(model, micro_batches, objective, scaler, group)
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            local_mean = mean_loss(window.forward(batch), window.counts(batch))
            window.backward(local_mean / len(window))
    return window.result()
