from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._core.buffer_pool import using_pool
from accum_impls._core.in_place import adding_in_place, fused_layers
from accum_impls._core.terms import mean_loss
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult


def fused(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
    sync_each: bool = False,
) -> WindowResult:
    """Works as `token_normalized` does, but adds weight gradients straight into `.grad`.

    Autograd makes a new gradient for each weight and micro-batch, then adds it. Here linear
    layers and embeddings skip that temporary. The model is as it was when this returns or raises.

    Args:
        model, micro_batches, objective, scaler, group, sync_each: As for `token_normalized`.

    Returns:
        A `WindowResult` with the window's true mean loss.

    Raises:
        ValueError, TypeError, NotImplementedError: As for `token_normalized`.
    """
    window = Window(
        model, micro_batches, objective, scaler, group, sync_each=sync_each, may_recut=True
    )
    global_counts = window.global_counts()
    with fused_layers(model) as weights, using_pool():
        for batch, syncs in window:
            with window.ranks.average_gradients(syncs):
                share = mean_loss(window.forward(batch), global_counts)
                with adding_in_place(weights):
                    window.backward(share * window.ranks.size)
    return window.result()
