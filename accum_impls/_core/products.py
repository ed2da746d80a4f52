"""Adding a matrix product into a sum that may have more bits than its factors."""

from functools import cache

import torch
from torch import Tensor


def add_product_(total: Tensor, left: Tensor, right: Tensor, *, keep: bool = True) -> Tensor:
    """`total += left @ right`. With `keep=False`, what `total` held is not read."""
    if total.dtype == left.dtype:
        return total.addmm_(left, right, beta=keep)
    if _widens_as_it_multiplies(total.device, left.dtype):
        return _add_widened_(total, left, right, keep)
    return total.add_(left @ right) if keep else total.copy_(left @ right)


def _add_widened_(total: Tensor, left: Tensor, right: Tensor, keep: bool) -> Tensor:
    return torch.addmm(total, left, right, total.dtype, beta=keep, out=total)


@cache
def _widens_as_it_multiplies(device: torch.device, dtype: torch.dtype) -> bool:
    """Only CUDA has that kernel. Small whole numbers multiply exactly, so it has to be equal."""
    if device.type != "cuda":
        return False
    numbers = torch.randint(-2, 3, (3, 48, 48), generator=torch.Generator().manual_seed(0))
    left, right, total = numbers[0].T, numbers[1], 2**20 + numbers[2]
    factors = left.to(device, dtype), right.to(device, dtype)
    try:
        added = _add_widened_(total.to(device, torch.float32), *factors, True)
        written = _add_widened_(torch.full_like(added, torch.nan), *factors, False)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    product = (left @ right).float()
    return added.cpu().equal(total + product) and written.cpu().equal(product)
