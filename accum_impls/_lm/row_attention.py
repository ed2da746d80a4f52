"""Attention within each row of a pack, so that its cost follows the rows and not the pack."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accum_impls._core.autocast import matmul_dtype, rounding_bound, without_autocast

Kernels = tuple[tuple[torch.dtype, int], ...]  # the dtypes and head widths that varlen_attn takes


class Rows:
    """Where a pack's rows end. `bounds` may repeat its last entry, and `longest` be too high."""

    def __init__(self, bounds: Tensor, longest: int, device: torch.device, kernels: Kernels):
        self.bounds, self.longest, self.kernels = bounds, longest, kernels
        self.on_device = bounds.to(device, non_blocking=device.type != "cpu") if kernels else bounds
        self.head_widths: set[int] = set()  # those seen so far


class RowMask:
    """Stands for a pack's mask in `F.scaled_dot_product_attention`, which then goes row by row.

    It reaches a checkpoint's second pass as any mask does. Any other use of it raises.
    """

    def __init__(self, rows: Rows, of_one_row: Tensor | None = None) -> None:
        self.rows, self.of_one_row = rows, of_one_row  # None is the causal mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "scaled_dot_product_attention":
            return NotImplemented
        return _attend(*args, **(kwargs or {}))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: RowMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    rows, mask, dtype = attn_mask.rows, attn_mask.of_one_row, matmul_dtype(query)
    query, key, value = (each.to(dtype) for each in (query, key, value))
    if key.shape[1] != query.shape[1]:
        key, value = (e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value))
    heads = query, key, value
    is_plain = mask is None and not dropout_p and value.shape[-1] == query.shape[-1]
    if is_plain and any(dtype == own and query.shape[-1] == width for own, width in rows.kernels):
        return _by_the_kernel(*heads, rows.on_device, rows.longest, scale)
    if torch.compiler.is_compiling():
        from accum_impls._lm.compiled_attention import attend_in_a_graph

        return attend_in_a_graph(*heads, rows.bounds, mask, dropout_p, scale)
    rows.head_widths.add(query.shape[-1])
    return row_by_row(*heads, rows.bounds, mask, dropout_p, scale)


def row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """Each of the three is (1, heads, tokens, width). `bounds` is on the host."""
    attended = [
        F.scaled_dot_product_attention(
            q, k, v, corner_of(mask, q.shape[2]), dropout, is_causal=mask is None, scale=scale
        )
        for q, k, v in by_row(bounds, query, key, value)
    ]
    return torch.cat(attended, dim=2)


def by_row(bounds: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    lengths = [each for each in bounds.diff().tolist() if each]
    return list(zip(*(each.split(lengths, dim=2) for each in tensors), strict=True))


def corner_of(mask: Tensor | None, length: int) -> Tensor | None:
    return None if mask is None else mask[..., :length, :length]


def _by_the_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    result: Any = varlen_attn(
        q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0)
    )
    return result.transpose(0, 1).unsqueeze(0)


def kernels_for(device: torch.device, head_widths: frozenset[int]) -> Kernels:
    dtypes = (torch.bfloat16, torch.float16) if device.type == "cuda" else ()
    pairs = ((dtype, width) for dtype in dtypes for width in sorted(head_widths))
    return tuple(pair for pair in pairs if _kernel_agrees(device, *pair))


@cache
def _kernel_agrees(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """With its twin, forward and backward. Older cards and releases of torch lack it."""
    generator = torch.Generator().manual_seed(0)
    bounds = torch.tensor([0, 1, 151, 170, 170], dtype=torch.int32)
    drawn = torch.randn(4, 1, 170, 2, width, generator=generator).to(device, dtype).transpose(2, 3)
    query, key, value, slope = (each.clone().requires_grad_() for each in drawn)
    heads = query, key, value

    def with_gradients(result: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(result, heads, slope)
        return [each.float() for each in (result, *gradients)]

    with torch.enable_grad(), without_autocast(device):
        try:
            due = with_gradients(row_by_row(*heads, bounds, None, 0.0, 0.05))
            got = with_gradients(_by_the_kernel(*heads, bounds.to(device), 256, 0.05))
        except torch.OutOfMemoryError:
            raise
        except (ImportError, RuntimeError, TypeError):
            return False
    bound = rounding_bound([dtype], device) / 2
    return all((a - b).norm() <= bound * b.norm() for a, b in zip(got, due, strict=True))
