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
    """Each micro-batch's mean ÷ k, with gradients synced on the last micro-batch only.

    The gradient of `naive` for a k-th of the traffic: it equals the full batch only when all
    micro-batches have the same count.
    """
    window = Window(model, micro_batches, objective, scaler, group)
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            local_mean = mean_loss(window.forward(batch), window.counts(batch))
            window.backward(local_mean / len(window))
    return window.result()
