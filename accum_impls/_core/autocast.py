"""Reading and suspending autocast on any device, those without it included."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _is_on(device) else nullcontext()


def matmul_dtype(weight: torch.Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight would multiply right now."""
    if _is_on(weight.device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype


def rounding_bound(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """How far, relatively, two kernels can be apart on one pass that computes in these dtypes."""
    coarsest = max((torch.finfo(each).eps for each in dtypes if each.is_floating_point), default=0)
    if device.type == "cuda" and coarsest >= torch.finfo(torch.float32).eps:
        coarsest = max(coarsest, torch.finfo(torch.float16).eps)  # TF32 has fp16's digits
    return max(8 * coarsest, 2e-5)  # a float64 model may have norms in fp32


def _is_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
