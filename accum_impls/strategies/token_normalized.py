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
    """Divides each micro-batch's summed loss by the count of the whole window on all ranks.

    It equals the full batch whenever the loss adds up over rows, however the rows are split. It
    leaves the gradient in `.grad`. Clear the gradients before it, and clip and step after it.

    Args:
        model: A plain module, one in DDP, or one after `fully_shard`.
        micro_batches: This rank's micro-batches of one window, such as `split(batch, 4)`.
        objective: The summed loss and its count, such as `causal_lm()`.
        scaler: A GradScaler for fp16. The gradients stay scaled, as in plain PyTorch.
        group: For a plain model, the ranks that share the window and average their gradients.
        sync_each: Syncs the gradients after every micro-batch, and not only after the last. Under
            FSDP2 that saves memory, and costs k times the traffic.

    Returns:
        A `WindowResult` with the window's mean loss.

    Raises:
        ValueError: With the cause, if the gradient could not be the promised one, a single
            rank has no micro-batch, or DDP has `static_graph=True`.
        TypeError: If `micro_batches` is one batch and not a list, or the objective returns None.
        NotImplementedError: For FSDP1 and tensor parallelism.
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
