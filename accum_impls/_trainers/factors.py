"""From the records of a whole window, the factor that makes its gradient the full batch's.

Each micro-batch went backward as its plain sum. So one factor, coefficient ÷ the window's count,
mends them all, once every record shows that the loss is such a mean.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from accum_impls._trainers.reading import GIVE_A_COUNT
from accum_impls._trainers.records import Record, TermRecord, coefficient_beside, same


class UnequalCountsError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The loss's terms began this window with equal counts and went backward together, but "
            "their counts then differed. Pass make_exact separate_terms=True, which gives each "
            "term a backward pass of its own."
        )


@dataclass(frozen=True)
class Division:
    """How the loop as it was written deals with k."""

    k: int  # the micro-batches in a full window
    by_framework: int  # what the framework divides each loss by
    is_up_to_the_user: bool = False  # the framework does not know that there are windows


@dataclass(frozen=True)
class Solution:
    factors: dict[int, float]  # for each group of terms
    coefficient: float | None  # of the first term
    count: float


def solve(by_rank: list[list[Record]], division: Division, usual: float) -> Solution:
    """`usual` is the coefficient of the window before. Raises a ValueError with the cause."""
    if obstacle := next((r.obstacle for own in by_rank for r in own if r.obstacle), None):
        raise ValueError(obstacle)
    filled = [[each for each in own if each.terms] for own in by_rank]
    records = [each for own in filled for each in own]
    if len({len(each.terms) for each in records}) > 1:
        raise ValueError(
            "The loss has a term in some micro-batches that it lacks in others, so that term's "
            "count in the window is not known. Always add it, as a sum ÷ its count.clamp(min=1)."
        )
    means = [
        _mean_of([[each.terms[place] for each in own] for own in filled], division, usual, place)
        for place in range(len(records[0].terms) if records else 0)
    ]
    present = [each for each in means if each is not None]
    if not present:
        return Solution({}, None, 0)
    undone = _own_division_by_k(records, sum(a for a, _ in present), division, len(by_rank[0]))
    factors: dict[int, float] = {}
    for record in records:
        for term, mean in zip(record.terms, means, strict=True):
            if mean is not None and not term.is_empty:
                factor = undone * mean[0] / mean[1] / (term.weight * record.size(term.group))
                if not same(factors.setdefault(term.group, factor), factor):
                    raise UnequalCountsError
    return Solution(factors, present[0][0], present[0][1])


def _mean_of(
    by_rank: list[list[TermRecord]], division: Division, usual: float, place: int
) -> tuple[float, float] | None:
    """The term's coefficient and the window's count. None if it has no targets."""
    terms = [each for own in by_rank for each in own]
    if all(each.is_empty for each in terms):
        return None
    _require_no_statistics([each for each in terms if not each.is_empty])
    found = [*_own_means(terms), *_window_means(by_rank, division.by_framework)]
    if not found:
        raise ValueError(_why_no_mean(terms, place))
    # Equal counts in a short window fit both kinds, with other coefficients.
    is_stated = any("stated" in each.means for each in terms)
    return next((each for each in found if same(each[0], usual) and not is_stated), found[0])


def _require_no_statistics(terms: list[TermRecord]) -> None:
    if len(terms) > 1 and all(each.has_normalized_weights for each in terms):
        raise ValueError(
            "The loss's weights or advantages are normalized in each micro-batch, and the full "
            "batch would have others. Normalize them before the batch is split. If you have, pass "
            "make_exact a count=."
        )
    if any(each.class_weights != terms[0].class_weights for each in terms):
        raise ValueError(
            "The loss's class weights change with the micro-batch, and the full batch would have "
            "others. Take them from the whole data set."
        )


def _own_means(terms: list[TermRecord]) -> Iterator[tuple[float, float]]:
    filled = [each for each in terms if not each.is_empty]
    for name in filled[0].means:
        means = [each.means[name] for each in terms if name in each.means]
        coefficients = [e.means[name].coefficient for e in filled if _counts_some(e, name)]
        is_common = coefficients and all(name in each.means for each in filled)
        if is_common and (steady := _steady(coefficients)) is not None:
            yield steady, sum(each.count for each in means)


def _counts_some(term: TermRecord, name: str) -> bool:
    return name in term.means and term.means[name].count > 0


def _window_means(by_rank: list[list[TermRecord]], k: int) -> Iterator[tuple[float, float]]:
    """For a loop that already divides by the count of the window, or of this rank's part of it."""
    terms = [each for own in by_rank for each in own]
    for name in terms[0].counts:
        if not all(name in each.counts for each in terms):
            continue
        totals = [sum(each.counts[name] for each in own) for own in by_rank]
        for divisors in ([sum(totals) / len(totals)] * len(totals), totals):
            coefficients = [
                coefficient_beside(each.factors, k / divisor) if divisor else None
                for own, divisor in zip(by_rank, divisors, strict=True)
                for each in own
                if not each.is_empty
            ]
            if (steady := _steady(coefficients)) is not None:
                yield steady, sum(totals)


def _steady(coefficients: list[float | None]) -> float | None:
    first = coefficients[0]
    if first is None or not all(each is not None and same(each, first) for each in coefficients):
        return None
    return first


def _why_no_mean(terms: list[TermRecord], place: int) -> str:
    which = f"Term {place + 1} of the loss" if place else "The loss"
    weights = ", ".join(f"{each.weight:.4g}" for each in terms[:4])
    if all(each.means or each.is_empty for each in terms):
        return (
            f"{which} is multiplied by a number that follows the micro-batch and is not its "
            f"count. Its sum had the weights {weights}, so the window has no one mean."
        )
    return (
        f"{which} is a sum that was not seen to be divided by the number of its targets or rows. "
        f"It had the weights {weights}. {GIVE_A_COUNT}"
    )


def _own_division_by_k(
    records: list[Record], coefficients: float, division: Division, length: int
) -> float:
    """What undoes the user's own ÷ k. The mean of k terms is not one."""
    outermost = _steady([each.outermost for each in records])
    lengths = {division.k, length} if division.is_up_to_the_user else {division.k}
    k = next((n for n in lengths if n > 1 and outermost and same(outermost, 1 / n)), None)
    is_given = "given" in records[0].terms[0].means
    if k is None or (same(coefficients, 1) and not is_given):
        return 1
    if division.is_up_to_the_user and division.by_framework == 1:
        return k
    if not records[0].ends_in_a_division:
        return 1
    if division.by_framework == 1 and k > 2:  # a loss is often halved for reasons of its own
        return k
    raise ValueError(
        f"The loss is divided by {k}, which is also the number of micro-batches. If that is for "
        "accumulation, remove it, since make_exact weighs the micro-batches. If it is part of the "
        f"loss, write it as × {1 / k:.4g}."
    )
