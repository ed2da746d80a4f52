"""Names the micro-batches' weights with the verifier's formulas."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from accum_bench.audit.analysis.pieces import Piece, padded
from accum_bench.audit.analysis.records import Step
from accum_impls.bench_api import (
    BUCKETS,
    EXACT,
    Column,
    Finding,
    Sample,
    Weighting,
    combine,
    name_weighting,
    over,
    table,
    with_fixed_k,
)

_OF_RANKS = ("world_size_factor", "per_rank_denominator")
_OF_K = ("not_divided", "divided_twice")
_VAGUE = ("unexplained", "wrong_scale")


def name_weights(
    pieces: list[Piece],
    steps: tuple[Step, Step],
    tolerance: float,
    is_right_on_one_rank: Callable[[], bool],
) -> Finding | None:
    """None if every micro-batch got its due."""
    if len(pieces) > BUCKETS or _sample(pieces, tolerance, counted=False).fits_rightly():
        return None
    k = steps[0].split.accum_steps
    findings = []
    # A reference that is split may have the fault too, with its own k.
    for factor in dict.fromkeys((1, 1 / k, k)):
        scaled = [replace(each, due=each.due * factor) for each in pieces]
        for counted in (True, False)[any(each.count is None for each in pieces) :]:
            sample = _sample(scaled, tolerance, counted=counted)
            finding = _by_formula(sample, steps[1], is_right_on_one_rank)
            if finding is not None:
                return finding if counted else _without_counts(finding)
            if factor == 1 and (finding := name_weighting(sample, lambda: None)):
                findings.append(finding if counted else _without_counts(finding))
    return min(findings, key=lambda each: each.cause in _VAGUE, default=None)


class _Sample(Sample):
    def fits_rightly(self) -> bool:
        total = sum(column.count for column in self.columns)
        return self.fits([over(1, total)] * len(self.columns))


def _sample(pieces: list[Piece], tolerance: float, *, counted: bool) -> _Sample:
    """Without counts, each loss is taken for a mean, whose due is its share of the count."""
    counts = [(each.count or 0.0) if counted else each.due * (each.count != 0) for each in pieces]
    total = sum(counts)
    columns = []
    for number, (piece, count) in enumerate(zip(pieces, counts, strict=True)):
        if piece.gradient is None:  # only its weight is known, so any direction of its own will do
            gradient = torch.zeros(BUCKETS, dtype=torch.float64)
            gradient[number] = count
        else:
            gradient = padded(piece.gradient) * piece.due * total
        columns.append(Column(piece.rank, piece.position, "loss", count, piece.rows, 0, gradient))
    observed = combine(columns, [over(each.got, each.due * total) for each in pieces])
    return _Sample(columns, observed, tolerance)


def _by_formula(
    sample: Sample, step: Step, is_right_on_one_rank: Callable[[], bool]
) -> Finding | None:
    full, k = step.split.accum_steps, sum(column.rank == 0 for column in sample.columns)
    short = [with_fixed_k(full, k, of_means=each) for each in (False, True)]
    fitting: list[Weighting] = [
        each
        for each in (*short * (k < full), *EXACT)
        if (k > 1 or each.cause not in _OF_K) and sample.fits(sample.weights_under(each))
    ]
    causes = {each.cause for each in fitting}
    if causes & set(_OF_K) and "world_size_factor" in causes:  # k equals the number of ranks
        of_ranks = is_right_on_one_rank()
        fitting = [each for each in fitting if (each.cause in _OF_RANKS) == of_ranks]
    if not fitting:
        return None
    got = sample.weights_under(fitting[0])
    return Finding(fitting[0].cause, fitting[0].explanation, table(sample.columns, got))


def _without_counts(finding: Finding) -> Finding:
    weights = tuple(replace(each, count=math.nan) for each in finding.weights)
    if finding.cause in ("miscounted_denominator", "wrong_scale"):
        factor = over(sum(each.got for each in weights), sum(each.due for each in weights))
        explanation = f"The direction is right, and every weight is × {factor:.4g}."
        return Finding("wrong_scale", explanation, weights)
    return replace(finding, weights=weights)
