"""How much each micro-batch counted for, against how much it should have.

Where the loss's terms cannot be read, two kinds of evidence can tell: a fit of the reference's
gradient to the micro-batches' own, and a plain factor between the two gradients.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accum_bench.audit.analysis.records import Pass, Step, Term, whole
from accum_impls.bench_api import BUCKETS, Column, clip_norm, least_squares, multiple, same

# Sums of the same numbers in another order, after a GPU's reductions and a sketch.
SUMS_AGREE = 1e-4


@dataclass(frozen=True)
class Piece:
    """One micro-batch. `got` and `due` are what its `gradient` was and should be multiplied by."""

    rank: int
    position: int
    rows: int
    count: float | None
    gradient: Tensor | None
    got: float = 1
    due: float = 1


def pieces_of(step: Step, reference: Step) -> list[Piece]:
    """A script may run several backward passes for each micro-batch, or one for all."""
    each_has = max(len(reference.first.passes) // reference.split.accum_steps, 1)
    pieces = []
    for share in step.shares:
        rows, passes = share.rows_by_pass(), share.passes
        size = each_has if len(passes) % each_has == 0 else 1
        groups = [slice(start, start + size) for start in range(0, len(passes), size)]
        if len(groups) == 1 < step.split.accum_steps and len(rows[0]) != 1:
            k = len(rows[0]) or step.split.accum_steps
            counts = [_count_of(each) for each in passes[0].terms]
            pieces += [
                Piece(share.rank, i, rows[0][i] if rows[0] else 1, count, None)
                for i, count in enumerate(counts if len(counts) == k else [None] * k)
            ]
            continue
        pieces += [
            Piece(share.rank, position, sum(rows[group][0]) or 1, *_merged(passes[group]))
            for position, group in enumerate(groups)
        ]
    return pieces


def _count_of(term: Term) -> float | None:
    """Only a cross-entropy's is certain."""
    return term.counts[0] if term.classes else None


def _merged(passes: list[Pass]) -> tuple[float | None, Tensor | None]:
    terms = [term for each in passes for term in each.terms]
    sketches = [each.sketch.double() for each in passes if each.sketch is not None]
    return (
        _count_of(terms[0]) if len(terms) == 1 else None,
        torch.stack(sketches).sum(0) if len(sketches) == len(passes) else None,
    )


def fitted(pieces: list[Piece], target: Tensor, tolerance: float) -> list[float] | None:
    """The weights that make the micro-batches' gradients into `target`, if any do."""
    vectors = [piece.gradient for piece in pieces if piece.gradient is not None]
    # In a model of a few parameters, any vector is such a sum.
    if len(vectors) < len(pieces) or target.count_nonzero() < len(pieces) + 2:
        return None
    weights = least_squares(vectors, target)
    if weights is None:
        return None
    made = torch.stack(vectors, 1) @ torch.tensor(weights, dtype=torch.float64)
    return weights if same(made, target, tolerance) else None


def by_fit(
    pieces: list[Piece], right: Tensor, observed: Tensor, tolerance: float
) -> list[Piece] | None:
    due = fitted(pieces, right, tolerance)
    got = fitted(pieces, observed, SUMS_AGREE) if observed.any() else [0.0] * len(pieces)
    if due is None or got is None:
        return None
    weighed = [replace(p, got=a, due=c) for p, a, c in zip(pieces, got, due, strict=True)]
    # One that the reference has no use for is other data.
    with_gradient = [
        each.due for each in weighed if each.gradient is not None and each.gradient.any()
    ]
    return weighed if min(with_gradient) > 1e-4 * max(with_gradient) else None


def by_factor(
    pieces: list[Piece], right: Tensor, observed: Tensor, tolerance: float
) -> list[Piece] | None:
    factor = multiple(observed, right, tolerance)
    if factor is None or right.count_nonzero() < 2:
        return None
    return [replace(each, gradient=None, got=factor * each.rows, due=each.rows) for each in pieces]


def clipped_by_hand(step: Step, reference: Step) -> float | None:
    """The norm, if the weights are those that clipping the running sum leaves."""
    pieces = pieces_of(step, reference)
    got = fitted(pieces, whole(step.first.unclipped), SUMS_AGREE) if pieces else None
    if got is None or max(got) - min(got) < 100 * SUMS_AGREE * max(got):
        return None
    k = len(pieces) / len(step.shares)
    columns = [
        Column(each.rank, each.position, "loss", 1, each.rows, 0, k * padded(each.gradient))
        for each in pieces
        if each.gradient is not None
    ]
    return clip_norm(columns, [weight / k for weight in got], SUMS_AGREE)


def padded(sketch: Tensor) -> Tensor:
    """To the length of the verifier's sketches."""
    return torch.nn.functional.pad(sketch, (0, BUCKETS - len(sketch)))


def is_a_plain_sum(step: Step) -> bool:
    summed = step.summed_passes()
    return summed is not None and bool(multiple(whole(step.first.unclipped), summed, SUMS_AGREE))
