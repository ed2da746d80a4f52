"""The precisions a step can run in, and how a gradient is read in each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

Precision = Literal["fp64", "fp32", "bf16", "fp16"]
Gradient = dict[str, Tensor]

UNIT_ROUNDOFF: dict[Precision, float] = {
    "fp64": 2.0**-53,
    "fp32": 2.0**-24,
    "bf16": 2.0**-8,
    "fp16": 2.0**-11,
}
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**16  # GradScaler's own


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    dtype = _AUTOCAST_DTYPES.get(precision)
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def gradient_left_by(
    step: Callable[[GradScaler | None], object], model: nn.Module, precision: Precision
) -> Gradient:
    """Run `step(scaler)` on cleared gradients and take them, unscaled, off the model.

    In fp16 an overflow is ordinary: the scale is halved and the step repeated, as in training.
    """
    device = next(model.parameters()).device
    scale = _FIRST_SCALE
    while True:
        model.zero_grad()
        step(GradScaler(device.type, init_scale=scale) if precision == "fp16" else None)
        gradient = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        model.zero_grad()
        if precision != "fp16":
            return gradient
        if scale <= 1 or all(each.isfinite().all() for each in gradient.values()):
            return {name: each / scale for name, each in gradient.items()}
        scale /= 2
