"""Names the weighting that turned the micro-batches' gradients into the observed one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from accum_impls.verify._diagnosis import formulas
from accum_impls.verify._diagnosis.clipping import clip_norm
from accum_impls.verify._diagnosis.evidence import (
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
from accum_impls.verify._diagnosis.formulas import Weighting, tallies_of
from accum_impls.verify._faults import FIXES, Finding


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


def name_weighting(
    sample: Sample, longer: Longer, other_rows: Longer = lambda: None
) -> Finding | None:
    """None if every micro-batch got its right weight. `other_rows` has the same k."""
    columns = sample.columns
    right = right_weights(columns)
    if sample.fits(right):
        return None
    if named := _by_formula(sample, longer, other_rows):
        return replace(named[0], weights=table(columns, named[1]))
    terms = totals_of(columns)
    for term in terms if len(terms) > 1 else ():
        again = (partial(_alone, term, each) for each in (longer, other_rows))
        if named := _by_formula(sample.only(term), *again):
            own = iter(named[1])
            got = [next(own) if c.term == term else w for c, w in zip(columns, right, strict=True)]
            explanation = f"In the term {term!r} alone: {named[0].explanation}"
            return replace(named[0], explanation=explanation, weights=table(columns, got))
    fitted = _by_fitted_weights(sample, longer)
    is_open = len(terms) > 1 and fitted.cause in ("unexplained", "gradients_lost")
    return (_term_by_term(sample) if is_open else None) or fitted


def _alone(term: str, experiment: Longer) -> Sample | None:
    return None if (other := experiment()) is None else other.only(term)


def _term_by_term(sample: Sample) -> Finding | None:
    """For terms that are wrong in different ways. The cause is that of the one furthest off."""
    columns, found = sample.columns, []
    got = least_squares([column.gradient for column in columns], sample.observed)
    if got is None or not sample.fits(got):
        return None
    for term in totals_of(columns):
        own = [column for column in columns if column.term == term]
        weights = [weight for c, weight in zip(columns, got, strict=True) if c.term == term]
        alone = Sample(own, combine(own, weights), sample.tolerance)
        if finding := name_weighting(alone, lambda: None):
            found.append(
                ((alone.observed - combine(own, right_weights(own))).norm(), term, finding)
            )
    found.sort(key=lambda each: (each[2].cause == "unexplained", -each[0]))
    if not found:
        return None
    return Finding(
        found[0][2].cause,
        " ".join(f"In the term {term!r}: {each.explanation}" for _, term, each in found),
        table(columns, got),
        fix=" ".join(dict.fromkeys(each.fix or FIXES[each.cause] for *_, each in found)),
    )


def _by_formula(sample: Sample, longer: Longer, other_rows: Longer) -> _Named | None:
    def holds_for_longer(weighting: Weighting) -> bool:
        return (other := longer()) is not None and other.fits(other.weights_under(weighting))

    exact = [each for each in formulas.EXACT if sample.fits(sample.weights_under(each))]
    confirmed = [each for each in (*exact, *_with_fixed_k(sample)) if holds_for_longer(each)]
    right = right_weights(sample.columns)
    factor = sample.factor_on(right)
    if exact and not confirmed and factor and _changes_in(other_rows, factor):
        exact = []  # it was k or the number of ranks only by chance
    if exact and not confirmed and factor and _stays_in(longer, factor):
        exact = []  # a constant that equals k
    for weighting in confirmed or exact:
        finding = Finding(weighting.cause, weighting.explanation, fix=weighting.fix)
        return finding, sample.weights_under(weighting)
    if factor:
        return _name_factor(sample, factor, longer, other_rows), [
            factor * weight for weight in right
        ]
    for weighting in (formulas.PER_RANK, *formulas.MEANS, *formulas.MISCOUNTED_MEANS):
        weights = sample.weights_under(weighting)
        if factor := sample.factor_on(weights):
            further = (
                f" The result is also × {factor:.6g}." if abs(factor - 1) > sample.tolerance else ""
            )
            finding = Finding(weighting.cause, weighting.explanation + further)
            return finding, [factor * weight for weight in weights]
    return None


def _changes_in(experiment: Longer, factor: float) -> bool:
    """Whether another window gets another uniform factor."""
    if (other := experiment()) is None:
        return False
    found = other.factor_on(right_weights(other.columns))
    return found is not None and not math.isclose(found, factor, rel_tol=other.tolerance)


def _stays_in(experiment: Longer, factor: float) -> bool:
    if (other := experiment()) is None:
        return False
    return other.fits([factor * weight for weight in right_weights(other.columns)])


def _with_fixed_k(sample: Sample) -> list[Weighting]:
    k, candidates = tallies_of(sample.columns)[0].k, []
    for of_means in (False, True):
        undivided = sample.weights_under(formulas.with_fixed_k(1, k, of_means=of_means))
        full = over(1, sample.factor_on(undivided) or 0)
        if _is_whole(full, sample.tolerance) and round(full) not in (1, k):
            candidates.append(formulas.with_fixed_k(round(full), k, of_means=of_means))
    return candidates


def _name_factor(sample: Sample, factor: float, longer: Longer, other_rows: Longer) -> Finding:
    """A miscount is a denominator that something was counted for. A constant does not move."""
    tally, tolerance = tallies_of(sample.columns)[0], sample.tolerance
    denominator = tally.total / factor
    uniform = f"The direction is right, and every weight is × {factor:.6g}."
    if math.isclose(denominator, tally.all_rows, rel_tol=tolerance):
        return Finding(
            "miscounted_denominator",
            f"The loss was divided by the {tally.all_rows} rows where its count is "
            f"{tally.total:.6g}.",
            fix="Divide by the objective's count.",
        )
    if tally.total >= 2**15 and abs(denominator - ((tally.total + 2**15) % 2**16 - 2**15)) < 0.5:
        return Finding(
            "miscounted_denominator",
            f"The count of {tally.total:,.0f} wrapped around to {denominator:,.0f}, as in int16.",
            fix="Count in int64.",
        )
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
    is_a_count = is_counted and (not is_round or _changes_in(longer, factor))
    if (hints and not is_whole_ratio) or is_a_count or _changes_in(other_rows, factor):
        return Finding(
            "miscounted_denominator",
            f"The loss was divided by {denominator:.6g} where its count is {tally.total:.6g}"
            f"{''.join(hints)}.",
        )
    return Finding("wrong_scale", uniform)


def _by_fitted_weights(sample: Sample, longer: Longer) -> Finding:
    columns = sample.columns
    got = least_squares([column.gradient for column in columns], sample.observed)
    is_exact = got is not None and sample.fits(got)
    if not is_exact and (some := _with_an_end_missing(sample)):
        got, is_exact = some, True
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
    if min(got) >= 0 and _follow_the_data(columns, got, longer()):
        return Finding(
            "miscounted_denominator",
            "Each micro-batch was divided by a number that follows its data, and is not its count.",
            table(columns, got),
            fix=FIXES["not_divided"],
        )
    explanation = "The micro-batches got the weights below, which follow no known pattern."
    return Finding("unexplained", explanation, table(columns, got))


def _follow_the_data(columns: list[Column], got: list[float], longer: Sample | None) -> bool:
    """Whether a micro-batch that comes again, in another place, gets the same weight again."""
    if longer is None or len(totals_of(columns)) > 1:
        return False
    again = [weight for column, weight in zip(columns, got, strict=True) if column.position == 0]
    return longer.factor_on([*got, *again]) is not None


def _with_an_end_missing(sample: Sample) -> list[float] | None:
    """For more micro-batches than a fit can tell apart: the usual ways to lose some."""
    tallies = tallies_of(sample.columns)
    ends = [
        (c.position == 0, c.position == t.k - 1)
        for c, t in zip(sample.columns, tallies, strict=True)
    ]
    if not sample.observed.any():
        return [0.0] * len(ends)
    for base in (right_weights(sample.columns), sample.weights_under(formulas.MEANS[0])):
        for end, kept in ((1, True), (0, True), (1, False), (0, False)):
            weights = [w * (is_end[end] == kept) for w, is_end in zip(base, ends, strict=True)]
            if factor := sample.factor_on(weights):
                return [factor * weight for weight in weights]
    return None


def _is_whole(number: float, tolerance: float) -> bool:
    allowed = tolerance * abs(number)
    return round(number) != 0 and allowed < 0.25 and abs(number - round(number)) <= allowed
