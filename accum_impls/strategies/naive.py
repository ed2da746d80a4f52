from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult


def naive(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
) -> WindowResult:
    """Each micro-batch's mean ÷ k, with gradients synced every time.

    Equals the full batch only when all micro-batches have the same count, and all ranks the same
    number of them.
    """
    window = Window(model, micro_batches, objective, scaler, group, sync_each=True)
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            local_mean = mean_loss(window.forward(batch), window.counts(batch))
            window.backward(local_mean / len(window))
    return window.result()
