"""Recognises weights that come from clipping inside the window."""

from itertools import groupby

import torch

from accum_impls.verify._diagnosis.evidence import Column, combine, right_weights
from accum_impls.verify._diagnosis.formulas import MEANS, tallies_of

_SKETCH_ERROR = 0.05  # of a length
_Step = tuple[float, float]  # the factor that a step applied, and the norm that it left


def clip_norm(columns: list[Column], got: list[float], tolerance: float) -> float | None:
    """The one norm that every shrunk step was left with and no other step exceeds, if any."""
    tallies = tallies_of(columns)
    ranks, margin = tallies[0].ranks, max(10 * tolerance, 1e-6)
    summed_means = [
        weight * t.k for weight, t in zip(MEANS[0].weights(tallies), tallies, strict=True)
    ]
    for base in (right_weights(columns), MEANS[0].weights(tallies), summed_means):
        by_rank: list[list[tuple[float, torch.Tensor]]] = [[] for _ in range(ranks)]
        rows = zip(columns, got, base, strict=True)
        for (rank, _), group in groupby(rows, key=lambda row: (row[0].rank, row[0].position)):
            own, weights, unclipped = map(list, zip(*group, strict=True))
            gradient = ranks * combine(own, unclipped)  # as on its rank, before the average
            if gradient.any():
                kept = ranks * combine(own, weights) @ gradient / (gradient @ gradient)
                by_rank[rank].append((kept.item(), gradient))
        one_by_one = [(kept, kept * g.norm().item()) for rank in by_rank for kept, g in rank]
        # On several ranks the last clip acts on their average.
        running = [step for rank in by_rank for step in _running(rank)[: -1 if ranks > 1 else None]]
        for steps in (running, one_by_one):
            if norm := _common_norm(steps, margin):
                return norm
    return None


def _running(pieces: list[tuple[float, torch.Tensor]]) -> list[_Step]:
    """Clipping the running sum leaves each micro-batch the product of all later factors.

    The earliest ones may have been clipped so often that their weights are lost in rounding.
    """
    steps, total = [], torch.zeros(())
    for position, (kept, gradient) in enumerate(pieces):
        later = pieces[position + 1][0] if position + 1 < len(pieces) else 1.0
        total = total + kept * gradient
        if kept > 1e-9 and later > 0:
            steps.append((kept / later, total.norm().item() / later))
    return steps


def _common_norm(steps: list[_Step], margin: float) -> float | None:
    clipped = [norm for factor, norm in steps if factor < 1 - margin]
    if len(clipped) < 2 or any(not 0 < factor <= 1 + margin for factor, _ in steps):
        return None
    highest = max(norm for _, norm in steps)
    return highest if min(clipped) >= (1 - _SKETCH_ERROR) * highest else None
