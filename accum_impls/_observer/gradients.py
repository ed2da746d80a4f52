"""A few elements of each gradient, always the same ones, wherever its shards lie.

Every linear relation between gradients holds for such samples, and taking one reads no more.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_ELEMENTS, _FEWEST, _MOST = 8192, 16, 2048  # of all parameters together, and of each


@dataclass(frozen=True)
class Unit:
    """A parameter's gradient on this rank: flat parts, and where each starts. None is all zeros."""

    key: int  # under which its arrivals are kept
    size: int
    parts: list[tuple[Tensor | None, int, int]]  # with their lengths


def sample_size(parameters: int) -> int:
    return min(max(_ELEMENTS // max(parameters, 1), _FEWEST), _MOST)


def sample(tensor: Tensor, count: int) -> Tensor:
    whole = _plain(tensor)
    return whole.take(_places(whole.numel(), count, whole.device))


def local_sample(tensor: Tensor | None, count: int) -> Tensor | None:
    """Of this rank's own part, which only shows whether that has changed."""
    local = getattr(tensor, "to_local", lambda: tensor)()
    return None if local is None or not local.numel() else sample(local, count)


def sample_of(unit: Unit, count: int) -> tuple[Tensor, Tensor]:
    """The elements, and which of them this rank holds."""
    places = _places(unit.size, count, torch.device("cpu"))
    values, held = None, torch.zeros_like(places, dtype=torch.bool)
    for part, start, length in unit.parts:
        if length == unit.size and part is not None:
            return sample(part, count), ~held
        is_here = (places >= start) & (places < start + length)
        held |= is_here
        if part is not None and length:
            own = _plain(part).take((places - start).clamp(0, length - 1).to(part.device))
            values = own.where(is_here.to(part.device), 0 if values is None else values)
    return torch.zeros_like(places, dtype=torch.float32) if values is None else values, held


def unit_of(parameter: Any) -> Unit:
    """Of a parameter that is whole, or a DTensor."""
    if not hasattr(parameter, "placements"):
        return Unit(id(parameter), parameter.numel(), [(parameter.grad, 0, parameter.numel())])
    has_gradient = parameter.grad is not None
    local, start, _ = own_part((parameter.grad if has_gradient else parameter).detach())
    return Unit(
        id(parameter), parameter.numel(), [(local if has_gradient else None, start, local.numel())]
    )


def on_the_cpu(samples: list[Any]) -> list[Any]:
    """In one copy for each device. None stays None."""
    found = list(samples)
    for device in {each.device for each in samples if each is not None}:
        own = [n for n, each in enumerate(samples) if each is not None and each.device == device]
        joined = torch.cat([samples[n] for n in own]).cpu().double()
        for n, part in zip(own, joined.split([len(samples[n]) for n in own]), strict=True):
            found[n] = part
    return found


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.real if tensor.is_complex() else tensor


@lru_cache(4096)
def _places(size: int, count: int, device: torch.device) -> Tensor:
    """A stride near the golden section spreads them evenly, and fewer are the start of more."""
    stride = int(size * 0.618)
    while math.gcd(stride, size) > 1:
        stride += 1
    with torch.inference_mode(False):
        return torch.arange(min(count, size), device=device) * stride % max(size, 1)


def own_part(tensor: Any) -> tuple[Tensor, int, list[Any]]:
    """This rank's elements, the index of the first, and the groups that hold the others."""
    if not hasattr(tensor, "placements"):
        return tensor, 0, []
    mesh, first, rows, groups = tensor.device_mesh, 0, len(tensor) if tensor.dim() else 1, []
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ == "Shard" and placement.dim == 0:
            share = -(-rows // mesh.size(axis))
            before = min(share * mesh.get_local_rank(axis), rows)
            first, rows = first + before, min(share, rows - before)
            groups.append(mesh.get_group(axis))
        elif not placement.is_replicate():
            return tensor.full_tensor(), 0, []
    return tensor.to_local(), first * tensor.shape[1:].numel(), groups
