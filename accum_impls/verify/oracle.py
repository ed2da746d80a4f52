"""The right answer: one forward and one backward pass over the whole batch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.amp import GradScaler

from accum_impls.verify.precision import Gradient, Precision, autocast, gradient_left_by


@dataclass(frozen=True)
class FullBatch:
    loss: float
    gradient: Gradient


def full_batch(
    model: nn.Module, mean_loss: Callable[[nn.Module], Tensor], precision: Precision
) -> FullBatch:
    """The gradient of `mean_loss(model)`, which closes over the whole batch.

    On a `float64_copy`, in "fp64", this is the oracle. On the model itself it shows how far
    plain PyTorch is from the oracle in that precision, which sets the tolerance.
    """
    device = next(model.parameters()).device
    losses = []

    def step(scaler: GradScaler | None) -> None:
        with autocast(precision, device):
            loss = mean_loss(model)
        (loss if scaler is None else scaler.scale(loss)).backward()
        losses.append(loss.item())

    gradient = gradient_left_by(step, model, precision)
    return FullBatch(losses[-1], gradient)
