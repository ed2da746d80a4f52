"""Attention row by row as one operator, so that torch.compile does not see the rows' lengths.

Only a compiled model imports this.
"""

from typing import Any

import torch
from torch import Tensor

from accum_impls._core.autocast import without_autocast
from accum_impls._lm.row_attention import by_row, corner_of, row_by_row

_outside_the_graph: Any = torch.compiler.disable(row_by_row)


def attend_in_a_graph(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    if dropout:  # backward below could not draw the same again
        return _outside_the_graph(query, key, value, bounds, mask, dropout, scale)
    return _forward(query, key, value, bounds, mask, scale).transpose(1, 2)


@torch.library.custom_op("accum_impls::row_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    with without_autocast(query.device):
        return row_by_row(query, key, value, bounds, mask, 0.0, scale).transpose(1, 2).contiguous()


@torch.library.custom_op("accum_impls::row_attention_backward", mutates_args=())
def _backward(
    slope: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """By hand, since autograd is off inside an operator."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    wide, found = torch.promote_types(query.dtype, torch.float32), []
    with without_autocast(query.device):
        for row in by_row(bounds, slope.transpose(1, 2), query, key, value):
            g, q, k, v = (each.to(wide) for each in row)
            scores = q @ k.mT * scale
            sees = corner_of(mask, q.shape[2])
            sees = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if sees is None else sees
            weights = scores.where(sees, -torch.inf).softmax(dim=-1)
            by_weight = g @ v.mT
            by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * scale
            found.append((by_score @ k, by_score.mT @ q, weights.mT @ g))
    dq, dk, dv = (torch.cat(each, dim=2).to(query.dtype) for each in zip(*found, strict=True))
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@_forward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


@_backward.register_fake
def _(slope: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in (query, key, value))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.scale = inputs[-1]


def _gradients(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(slope, *ctx.saved_tensors, ctx.scale), None, None, None


_forward.register_autograd(_gradients, setup_context=_keep)
