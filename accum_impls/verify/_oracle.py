"""The right answer: one forward and one backward pass over the whole batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_impls.verify._model.float64 import Widening, widened
from accum_impls.verify._precision import Gradient, Precision, autocast, gradient_left_by

Loss = Callable[[nn.Module], Tensor]


@dataclass(frozen=True)
class FullBatch:
    loss: float
    gradient: Gradient


def oracle_of(
    twin: nn.Module, shares: Iterable[Loss], widening: Widening | None = None
) -> FullBatch:
    """What every command compares with. `twin` is the model in float64, and the shares add up to
    the whole batch's mean loss."""
    with widened(widening):
        return in_parts(twin, shares, "fp64")


def full_batch(
    model: nn.Module, mean_loss: Loss, precision: Precision, *, scaled: bool = True
) -> FullBatch:
    """The gradient of `mean_loss(model)`, which closes over the whole batch.

    On the model itself it shows how far plain PyTorch is from the oracle in that precision, which
    sets the tolerance.
    """
    device = next(model.parameters()).device
    losses = []

    def step(scaler: GradScaler | None) -> None:
        with autocast(precision, device):
            loss = mean_loss(model)
        if loss.requires_grad:  # a batch without targets may be answered with a constant
            (loss if scaler is None else scaler.scale(loss)).backward()
        losses.append(loss.item())

    gradient = gradient_left_by(step, model, precision, scaled=scaled)
    return FullBatch(losses[-1], gradient)


def in_parts(
    model: nn.Module, shares: Iterable[Loss], precision: Precision, *, scaled: bool = True
) -> FullBatch:
    """The same for a mean loss that is given as a sum of shares, added up in fp32 or better."""
    loss, total = 0.0, None
    for share in shares:
        part = full_batch(model, share, precision, scaled=scaled)
        loss += part.loss
        if total is None:
            total = {
                name: each.to(torch.promote_types(each.dtype, torch.float32))
                for name, each in part.gradient.items()
            }
        else:
            for name in total:
                total[name] += part.gradient[name]
        del part  # or it would stay through the next pass
    assert total is not None
    return FullBatch(loss, total)
