"""Copies of a model and of a batch, so that a check leaves the originals as they were."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._containers import tensors_in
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
