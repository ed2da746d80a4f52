"""Names the weighting that turned the micro-batches' gradients into the observed one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from accum_impls.verify.diagnosis import weightings
from accum_impls.verify.diagnosis.clipping import clip_norm
from accum_impls.verify.diagnosis.evidence import (
    Column,
    combine,
    least_squares,
    multiple,
    over,
    right_weights,
    same,
    table,
    totals_of,
)
from accum_impls.verify.diagnosis.weightings import Weighting, tallies_of
from accum_impls.verify.faults import Finding


@dataclass(frozen=True)
class Sample:
    """A gradient, and the micro-batches that it was made from."""

    columns: list[Column]
    observed: Tensor
    tolerance: float

    def fits(self, weights: list[float]) -> bool:
        return same(combine(self.columns, weights), self.observed, self.tolerance)

    def weights_under(self, weighting: Weighting) -> list[float]:
        return weighting.weights(tallies_of(self.columns))

    def factor_on(self, weights: list[float]) -> float | None:
        return multiple(self.observed, combine(self.columns, weights), self.tolerance)

    def only(self, term: str) -> "Sample":
        """What is left for one term if all others were weighted rightly."""
        others = [column for column in self.columns if column.term != term]
        left = self.observed - combine(others, right_weights(others))
        return Sample([each for each in self.columns if each.term == term], left, self.tolerance)


# The same window with one more micro-batch on each rank. It tells ÷ k from ÷ ranks or a constant.
Longer = Callable[[], Sample | None]
_Named = tuple[Finding, list[float]]


def name_weighting(sample: Sample, longer: Longer) -> Finding | None:
    """None if every micro-batch got its right weight."""
    columns = sample.columns
    right = right_weights(columns)
    if sample.fits(right):
        return None
    if named := _by_formula(sample, longer):
        return replace(named[0], weights=table(columns, named[1]))
    terms = totals_of(columns)
    for term in terms if len(terms) > 1 else ():

        def longer_alone(term: str = term) -> Sample | None:
            return None if (other := longer()) is None else other.only(term)

        if named := _by_formula(sample.only(term), longer_alone):
            own = iter(named[1])
            got = [next(own) if c.term == term else w for c, w in zip(columns, right, strict=True)]
            explanation = f"In the term {term!r} alone: {named[0].explanation}"
            return replace(named[0], explanation=explanation, weights=table(columns, got))
    return _by_fitted_weights(sample)


def _by_formula(sample: Sample, longer: Longer) -> _Named | None:
    def holds_for_longer(weighting: Weighting) -> bool:
        return (other := longer()) is not None and other.fits(other.weights_under(weighting))

    exact = [each for each in weightings.EXACT if sample.fits(sample.weights_under(each))]
    confirmed = [each for each in (*exact, *_with_fixed_k(sample)) if holds_for_longer(each)]
    for weighting in confirmed or exact:
        return Finding(weighting.cause, weighting.explanation), sample.weights_under(weighting)
    right = right_weights(sample.columns)
    if factor := sample.factor_on(right):
        return _name_factor(sample, factor, longer), [factor * weight for weight in right]
    for weighting in (weightings.PER_RANK, *weightings.MEANS, *weightings.MISCOUNTED_MEANS):
        weights = sample.weights_under(weighting)
        if factor := sample.factor_on(weights):
            further = f" The result is also × {factor:.6g}." * (abs(factor - 1) > sample.tolerance)
            finding = Finding(weighting.cause, weighting.explanation + further)
            return finding, [factor * weight for weight in weights]
    return None


def _with_fixed_k(sample: Sample) -> list[Weighting]:
    k, candidates = tallies_of(sample.columns)[0].k, []
    for of_means in (False, True):
        undivided = sample.weights_under(weightings.with_fixed_k(1, k, of_means=of_means))
        full = over(1, sample.factor_on(undivided) or 0)
        if _is_whole(full, sample.tolerance) and round(full) not in (1, k):
            candidates.append(weightings.with_fixed_k(round(full), k, of_means=of_means))
    return candidates


def _name_factor(sample: Sample, factor: float, longer: Longer) -> Finding:
    """A miscount is a denominator that something was counted for. A constant does not move."""
    tally, tolerance = tallies_of(sample.columns)[0], sample.tolerance
    denominator = tally.total / factor
    uniform = f"The direction is right, and every weight is × {factor:.6g}."
    if math.isclose(denominator, tally.all_rows, rel_tol=tolerance):
        return Finding(
            "wrong_scale",
            f"{uniform} The loss was divided by the {tally.all_rows} rows, not by its count.",
            fix="Divide by the objective's count.",
        )
    other = longer()
    next_factor = other.factor_on(right_weights(other.columns)) if other else None
    moves = next_factor is not None and not math.isclose(next_factor, factor, rel_tol=tolerance)
    surplus = {
        tally.all_rows: ": one more for each row, as counting before the shift gives",
        -tally.all_rows: ": one less for each row, as shifting twice gives",
    }
    hints = [
        hint
        for extra, hint in surplus.items()
        if math.isclose(denominator, tally.total + extra, rel_tol=tolerance)
    ]
    is_whole_ratio = _is_whole(factor, tolerance) or _is_whole(1 / factor, tolerance)
    is_round = is_whole_ratio or any(
        math.isclose(float(f"{each:.4g}"), each, rel_tol=tolerance) for each in (factor, 1 / factor)
    )
    is_counted = _is_whole(denominator, tolerance) or _is_whole(
        denominator - tally.total, tolerance
    )
    if (hints and not is_whole_ratio) or (is_counted and (moves or not is_round)):
        return Finding(
            "miscounted_denominator",
            f"The loss was divided by {denominator:.6g} where its count is {tally.total:.6g}"
            f"{''.join(hints)}.",
        )
    return Finding("wrong_scale", uniform)


def _by_fitted_weights(sample: Sample) -> Finding:
    columns = sample.columns
    got = least_squares([column.gradient for column in columns], sample.observed)
    is_exact = got is not None and sample.fits(got)
    if not is_exact and (partial := _with_an_end_missing(sample)):
        got, is_exact = partial, True
    if got is None or not is_exact:
        explanation = "No weighting of the micro-batches gives this gradient."
        nearest = " The table has the nearest." if got else ""
        return Finding("unexplained", explanation + nearest, table(columns, got))
    sizes = [abs(w) * c.gradient.norm().item() for c, w in zip(columns, got, strict=True)]
    with_targets = [(c, size) for c, size in zip(columns, sizes, strict=True) if c.gradient.any()]
    lost = {
        (c.rank, c.position) for c, size in with_targets if size <= sample.tolerance * max(sizes)
    }
    if norm := clip_norm(columns, got, sample.tolerance):
        explanation = f"The gradient was clipped to a norm of about {norm:.3g} inside the window."
        return Finding("clipped_per_micro_batch", explanation, table(columns, got))
    if lost:
        pieces = len({(column.rank, column.position) for column, _ in with_targets})
        explanation = f"Of {pieces} micro-batches with targets, {len(lost)} left no gradient."
        return Finding("gradients_lost", explanation, table(columns, got))
    explanation = "The micro-batches got the weights below, which follow no known pattern."
    return Finding("unexplained", explanation, table(columns, got))


def _with_an_end_missing(sample: Sample) -> list[float] | None:
    """For more micro-batches than a fit can tell apart: the usual ways to lose some."""
    tallies = tallies_of(sample.columns)
    ends = [
        (c.position == 0, c.position == t.k - 1)
        for c, t in zip(sample.columns, tallies, strict=True)
    ]
    if not sample.observed.any():
        return [0.0] * len(ends)
    for base in (right_weights(sample.columns), sample.weights_under(weightings.MEANS[0])):
        for end, kept in ((1, True), (0, True), (1, False), (0, False)):
            weights = [w * (is_end[end] == kept) for w, is_end in zip(base, ends, strict=True)]
            if factor := sample.factor_on(weights):
                return [factor * weight for weight in weights]
    return None


def _is_whole(number: float, tolerance: float) -> bool:
    allowed = tolerance * abs(number)
    return round(number) != 0 and allowed < 0.25 and abs(number - round(number)) <= allowed
