"""Copies of a model and of a batch, so that a check leaves the originals as they were."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls.verify._model.tensor_hooks import carry_over


def copy_of(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor that still has its graph, such as a loss that a layer has kept.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *_torch.own_buffers(module).values())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():  # or a scripted model's copy would stay connected to the original
        twin = copy.deepcopy(model, memo)
    for own, original in zip(twin.parameters(), model.parameters(), strict=False):
        own.requires_grad_(original.requires_grad)
    carry_over(model, twin, memo)
    twin.zero_grad()
    return twin


def copy_of_batch(batch: Any, *, float64: bool = False, device: torch.device | None = None) -> Any:
    """With `device`, tensors on an accelerator move there, and those on the CPU stay."""
    memo: dict[int, Any] = {}
    for tensor in tensors_in(batch):
        dtype = wide_dtype(tensor) if float64 else tensor.dtype
        place = tensor.device if device is None or tensor.is_cpu else device
        clone = tensor.detach().to(place, dtype, copy=True)
        memo[id(tensor)] = clone.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(batch, memo)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.is_complex():
        return torch.complex128
    return torch.float64 if tensor.is_floating_point() else tensor.dtype


def tensors_in(batch: Any, depth: int = 8) -> list[Tensor]:
    """Those of any nesting of containers and plain objects, in a fixed order."""
    if isinstance(batch, Tensor):
        return [batch]
    if isinstance(batch, dict):
        members = list(batch.values())
    elif isinstance(batch, list | tuple):
        members = list(batch)
    elif callable(batch) or depth == 0:
        members = []
    else:
        slots = (name for kind in type(batch).__mro__ for name in getattr(kind, "__slots__", ()))
        members = [*getattr(batch, "__dict__", {}).values(), *(getattr(batch, n, 0) for n in slots)]
    return [tensor for member in members for tensor in tensors_in(member, max(depth - 1, 0))]
