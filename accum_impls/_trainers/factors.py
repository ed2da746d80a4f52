"""From the records of a whole window, the factor that makes its gradient the full batch's.

Each micro-batch went backward as its plain sum. So one factor, coefficient ÷ the window's count,
mends them all, once every record shows that the loss is such a mean.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from accum_impls._trainers.records import (
    GIVE_A_COUNT,
    Record,
    TermRecord,
    others_than,
    same,
)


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
    reads_as_one: bool = False  # the loss is told that its micro-batch is the whole batch


@dataclass(frozen=True)
class Solution:
    factors: dict[str, float]  # for each group of terms
    coefficient: float | None  # of the first term
    count: float


def solve(by_rank: list[list[Record]], division: Division, usual: float) -> Solution:
    """`usual` is the coefficient of the window before. Raises a ValueError with the cause."""
    if obstacle := next((r.obstacle for own in by_rank for r in own if r.obstacle), None):
        raise ValueError(obstacle)
    records = [each for own in by_rank for each in own if each.terms]
    _require_one_form(records)
    names = dict.fromkeys(term.name for each in records for term in each.terms)
    means = {}
    for place, name in enumerate(names):
        terms = [[t for each in own for t in each.terms if t.name == name] for own in by_rank]
        if not all(each.is_empty for own in terms for each in own):
            means[name] = _mean_of(terms, division, usual, place)
    if not means:
        return Solution({}, None, 0)
    coefficients = [coefficient for coefficient, _ in means.values()]
    undone = _own_division_by_k(records, sum(coefficients), division, len(by_rank[0]))
    factors: dict[str, float] = {}
    for record in records:
        for term in (each for each in record.terms if not each.is_empty):
            coefficient, count = means[term.name]
            factor = undone * coefficient / count / (term.weight * record.size(term.group))
            if not same(factors.setdefault(term.group, factor), factor):
                raise UnequalCountsError
    return Solution(factors, *next(iter(means.values())))


def _require_one_form(records: list[Record]) -> None:
    """A term may be missing where it has no targets, if it is clear which one is."""
    kinds = [Counter(term.name.partition(" ")[0] for term in each.terms) for each in records]
    numbers = {pair for own in kinds for pair in own.items()}
    if len(numbers) > len({kind for kind, _ in numbers}):
        raise ValueError(
            "The loss has a term in some micro-batches that it lacks in others, and has other "
            "terms like it. Always add it, as a sum ÷ its count.clamp(min=1)."
        )
    if len({tuple(each.penalties) for each in records}) > 1:
        raise ValueError("A penalty on the weights changes with the micro-batch. Keep it fixed.")


def _mean_of(
    by_rank: list[list[TermRecord]], division: Division, usual: float, place: int
) -> tuple[float, float]:
    """The term's coefficient and the window's count."""
    terms = [each for own in by_rank for each in own]
    _require_no_statistics([each for each in terms if not each.is_empty])
    found = list(_own_means(terms))
    if not division.reads_as_one:
        found += _window_means(by_rank, division.by_framework)
    if not found:
        raise ValueError(_why_no_mean(terms, place))
    # Equal counts in a short window fit both kinds, with other coefficients.
    return next((each for each in found if same(each[0], usual)), found[0])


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
    for name in (name for name in terms[0].means if all(name in each.means for each in terms)):
        means = [each.means[name] for each in terms]
        filled = [m for m, each in zip(means, terms, strict=True) if m.count and not each.is_empty]
        steady = _steady([each.coefficient for each in filled]) if filled else None
        if steady is not None and not terms[0].may_be_a_sum(name, steady):
            yield steady, sum(each.count for each in means)


def _window_means(by_rank: list[list[TermRecord]], k: int) -> Iterator[tuple[float, float]]:
    """For a loop that already divides by the count of the window, or of this rank's part of it."""
    terms = [each for own in by_rank for each in own]
    for name in terms[0].counts:
        if not all(name in each.counts for each in terms):
            continue
        totals = [sum(each.counts[name] for each in own) for own in by_rank]
        for divisors in ([sum(totals) / len(totals)] * len(totals), totals):
            coefficients = [
                _coefficient_beside(each, name, k / divisor) if divisor else None
                for own, divisor in zip(by_rank, divisors, strict=True)
                for each in own
                if not each.is_empty
            ]
            if (steady := _steady(coefficients)) is not None:
                yield steady, sum(totals)


def _coefficient_beside(term: TermRecord, name: str, wanted: float) -> float | None:
    left = others_than(term.factors, wanted)
    coefficient = None if left is None else abs(math.prod(left))
    return None if term.may_be_a_sum(name, coefficient) else coefficient


def _steady(coefficients: list[float | None]) -> float | None:
    first = coefficients[0]
    if first is None or not all(each is not None and same(each, first) for each in coefficients):
        return None
    return first


def _why_no_mean(terms: list[TermRecord], place: int) -> str:
    which = f"Term {place + 1} of the loss" if place else "The loss"
    weights = ", ".join(f"{each.weight:.4g}" for each in terms[:4])
    if any(terms[0].may_be_a_sum(name, m.coefficient) for name, m in terms[0].means.items()):
        return (
            f"{which} is a mean that is multiplied by the number of its rows or targets, which "
            f"makes it a sum. {GIVE_A_COUNT}"
        )
    if all(each.means for each in terms):
        return (
            f"{which} is multiplied by a number that follows the micro-batch and is not its "
            f"count. Its sum had the weights {weights}. If that number is drawn at random, as in "
            "mixup, pass make_exact a count= that gives the loss's denominator for a batch."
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
    if division.by_framework == 1 and any(
        n > 1 and n in each.divisors for each in records for n in lengths
    ):
        raise ValueError(_divided_by(max(lengths), "A term of the loss"))
    is_given = "given" in records[0].terms[0].means
    if k is None or (same(coefficients, 1) and not is_given):
        return 1
    if division.is_up_to_the_user and division.by_framework == 1:
        return k
    if not records[0].ends_in_a_division:
        return 1
    if division.by_framework == 1 and k > 2:  # a loss is often halved for reasons of its own
        return k
    raise ValueError(_divided_by(k, "The loss"))


def _divided_by(k: int, what: str) -> str:
    return (
        f"{what} is divided by {k}, which is also the number of micro-batches. If that is for "
        "accumulation, remove it, since make_exact weighs the micro-batches. If it is part of the "
        f"loss, write it as × {1 / k:.4g}."
    )
