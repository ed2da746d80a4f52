"""A tensor of any size as a short vector, with its linear relations intact.

It is the verifier's sketch for one tensor at a time, which may be a shard.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Primes, so that the columns of a weight matrix do not all land in the same buckets.
_BUCKETS = (2039, 1021, 509, 251, 127, 61, 31)
_NUMBERS_FOR_A_GRADIENT = 800_000
_real_randint = torch.randint  # this module is imported before anything is replaced


def buckets_for(tensors: int) -> int:
    fitting = (each for each in _BUCKETS if each * tensors <= _NUMBERS_FOR_A_GRADIENT)
    return next(fitting, _BUCKETS[-1])


def fold(tensor: Tensor, key: int, buckets: int) -> Tensor:
    """The last number is the squared norm. For a DTensor this is a collective."""
    local, start, groups = _own_part(tensor.detach())
    local = local.to_dense() if local.is_sparse else local
    flat = (torch.view_as_real(local) if local.is_complex() else local).reshape(-1)
    flat = flat if flat.element_size() >= 4 else flat.float()
    # Tensors start in different buckets, so that their sketches can be added.
    start += key * 631 % buckets
    signs = _signs(key, 2 * tensor.numel() // buckets + 3).to(flat)
    folded = flat.new_zeros(buckets + 1)
    stretch, offset = divmod(start, buckets)
    head = min(buckets - offset, len(flat))
    whole, tail = divmod(len(flat) - head, buckets)
    folded[offset : offset + head] = signs[stretch] * flat[:head]
    if whole:
        middle = flat[head : head + whole * buckets].view(whole, buckets)
        folded[:buckets] += (signs[stretch + 1 : stretch + 1 + whole] @ middle).to(flat)
    if tail:
        folded[:tail] += signs[stretch + 1 + whole] * flat[-tail:]
    folded[buckets] = torch.linalg.vector_norm(flat) ** 2
    for group in groups:
        dist.all_reduce(folded, group=group)
    return folded


@cache
def _signs(key: int, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(key)
    return 2 * _real_randint(2, (count,), generator=generator, device="cpu", dtype=torch.int8) - 1


def _own_part(tensor: Any) -> tuple[Tensor, int, list[Any]]:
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
