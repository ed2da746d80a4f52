"""A tensor of any size as a short vector, with its linear relations intact.

Unlike the verifier's sketch it takes one tensor at a time, which may be a shard, and its lengths
are good enough to be reported.
"""

from __future__ import annotations

from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from .shared import own_part

# Primes, so that the columns of a weight matrix do not all land in the same buckets.
_BUCKETS = (2039, 1021, 509, 251, 127, 61, 31)
_TILE = 61
_NUMBERS_FOR_A_GRADIENT = 800_000
_real_randint = torch.randint  # this module is imported before anything is replaced


def buckets_for(tensors: int) -> int:
    fitting = (each for each in _BUCKETS if each * tensors <= _NUMBERS_FOR_A_GRADIENT)
    return next(fitting, _BUCKETS[-1])


def fold(tensor: Tensor, key: int, buckets: int) -> Tensor:
    """The last number is the squared norm. For a DTensor this is a collective."""
    with torch.autocast(tensor.device.type, enabled=False):
        return _fold(tensor, key, buckets)


def _fold(tensor: Tensor, key: int, buckets: int) -> Tensor:
    local, start, groups = own_part(tensor.detach())
    local = local.to_dense() if local.is_sparse else local
    flat = (torch.view_as_real(local) if local.is_complex() else local).reshape(-1)
    flat = flat if flat.element_size() >= 4 else flat.float()
    # First whole stretches get a sign each, in one pass. Then each number of their sum gets one.
    width = _TILE * buckets
    start += key * 7919 % width  # tensors start in different buckets, so that sketches can be added
    signs = _signs(key, 2 * tensor.numel() // width + 3, flat.device).to(flat.dtype)
    stretch, offset = divmod(start, width)
    head = min(width - offset, len(flat))
    whole, tail = divmod(len(flat) - head, width)
    summed = flat.new_zeros(width)
    summed[offset : offset + head] = signs[stretch] * flat[:head]
    if whole:
        middle = flat[head : head + whole * width].view(whole, width)
        summed += signs[stretch + 1 : stretch + 1 + whole] @ middle
    if tail:
        summed[:tail] += signs[stretch + 1 + whole] * flat[-tail:]
    sketch = (summed * _signs(-1, width, flat.device)).view(_TILE, buckets).sum(0)
    folded = torch.cat([sketch, torch.linalg.vector_norm(flat)[None] ** 2])
    for group in groups:
        dist.all_reduce(folded, group=group)
    return folded


@cache
def _signs(key: int, count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(key)
    coins = _real_randint(2, (count,), generator=generator, device="cpu", dtype=torch.int8)
    return (2 * coins - 1).to(device)
