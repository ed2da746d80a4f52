"""Reading and suspending autocast on any device, those without it included."""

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


def _is_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
