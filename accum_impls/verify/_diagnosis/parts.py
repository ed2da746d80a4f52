"""Weighs each reduction on its own, where a loss adds several up and returns them as one term."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._loss_graph.reductions import kind_of, terms_of
from accum_impls._torch import Node
from accum_impls.verify._diagnosis.evidence import (
    Column,
    Seen,
    combine,
    least_squares,
    right_weights,
    same,
    table,
)
from accum_impls.verify._faults import Finding
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Twin

_MOST_PARTS = 8  # more are a sum over rows, written as a loop
_FIX = (
    "Return that part as a term of its own: a plain sum, with the number of what it sums as its "
    "count. Take any other statistic from the whole batch beforehand."
)


def by_parts(twin: Twin, seen: Seen, columns: list[Column], tolerance: float) -> Finding | None:
    """If other weights for the parts give the full batch, rows do not interact."""
    parts, right, is_named = [], [], len({column.term for column in columns}) > 1
    for column, weight in zip(columns, right_weights(columns), strict=True):
        own = _parts_of(twin, seen.layout.by_rank[column.rank][column.position], column, is_named)
        if own is None or not same(combine(own, [1] * len(own)), column.gradient, tolerance):
            return None
        parts += own
        right += [weight] * len(own)
    due = least_squares([each.gradient for each in parts], seen.right) if parts else None
    if due is None or not same(combine(parts, due), seen.right, tolerance):
        return None
    ratios: dict[str, list[float]] = {}
    for part, got, wanted in zip(parts, right, due, strict=True):
        if got and part.gradient.any():
            ratios.setdefault(part.term, []).append(wanted / got)
    is_one = partial(math.isclose, 1, rel_tol=max(100 * tolerance, 1e-6))
    wrong = {name: own for name, own in ratios.items() if not all(map(is_one, own))}
    means = [name for name, own in wrong.items() if is_one(sum(own))]
    sentences = [
        f"The loss's {name} is a mean inside a sum, and so is added once for each micro-batch."
        if name in means
        else f"The loss's {name} is divided by a number that follows the data but is not its count."
        for name in wrong
    ]
    cause = "not_divided" if means else "miscounted_denominator"
    finding = Finding(cause, " ".join(sentences), table(parts, right, due), fix=_FIX)
    return finding if wrong else None


def _parts_of(twin: Twin, piece: Any, column: Column, is_named: bool) -> list[Column] | None:
    """None if a part is no sum or mean, as the root of one is."""
    if not column.gradient.any():
        return []
    alone = {term: float(term == column.term) for term in twin.subject.counts([piece])}
    with twin.running():
        nodes = _reductions(twin.weighted(piece, alone)(twin.model))
        kinds = [kind_of(node) for node in nodes]
        if len(nodes) > _MOST_PARTS or not all(map(_is_a_reduction, nodes)):
            return None
    del nodes

    def only(position: int, model: nn.Module) -> Tensor:
        loss = twin.weighted(piece, alone)(model)
        for other, node in enumerate(_reductions(loss)):
            if other != position:
                node.register_prehook(_to_zeros)
        return loss

    where = f" in {column.term!r}" if is_named else ""
    return [
        replace(
            column,
            term=f"part {position + 1} ({kind}){where}",
            gradient=sketch(twin.gradient([partial(only, position)]).gradient),
        )
        for position, kind in enumerate(kinds)
    ]


def _reductions(loss: Tensor) -> list[Node]:
    return list(dict.fromkeys(term.node for term in terms_of(loss)))


def _is_a_reduction(node: Node) -> bool:
    return kind_of(node) in ("Sum", "Mean") or _torch.has_saved(node, "reduction")


def _to_zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)
