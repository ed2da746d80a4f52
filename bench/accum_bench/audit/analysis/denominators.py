"""Denominators that are wrong in both runs alike, and so leave their gradients equal."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from accum_bench.audit.analysis.records import Step
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.terms import Part, Series, is_near, series_of
from accum_impls.bench_api import Finding

_MOST_DIVISORS = 8
_FARTHEST_COUNT = 50  # times the right one, or as many times less
_FIX = "Divide by the whole window's count of exactly the items in that sum, after every mask."

# One term, in each step that shows it.
History = list[tuple[Step, Series]]


def histories(pairs: list[Pair]) -> list[History]:
    found: dict[tuple[str, str, int], History] = {}
    for pair in pairs:
        seen = Counter[tuple[str, str]]()
        for series in series_of(pair.reference, pair.layout) or ():
            seen[place := (series.term.source, series.term.kind)] += 1
            if any(series.counts[:1]) and not series.term.is_penalty:
                found.setdefault((*place, seen[place]), []).append((pair.reference, series))
    return list(found.values())


def _divisors(part: Part) -> list[float]:
    own = [1 / each for each in (*part.term.constants, part.late_factor) if each]
    return [abs(each) for each in (part.term.divisor, *own) if not is_near(abs(each), 1)]


def is_counted(part: Part, series: Series) -> bool:
    """Whether it is divided by a count of its items or its rows, whatever else it is scaled by."""
    divisors = _divisors(part)[:_MOST_DIVISORS]
    products = [math.prod(some) for size in range(4) for some in combinations(divisors, size)]
    counts = (*part.counts, part.rows, *series.counts, series.rows)
    shape = part.term.shape  # a box of four numbers may count as one
    features = [math.prod(shape[start:]) for start in range(len(shape), 0, -1)] or [1]
    return any(
        is_near(each * size, count) for each in products for size in features for count in counts
    )


def miscount(pairs: list[Pair]) -> tuple[Finding, float] | None:
    """With the factor on the gradient, or NaN if only one of several terms has it."""
    found = histories(pairs)
    for history in found:
        finding = _per_rank(history) or _miscount(history, found)
        if finding is None:
            continue
        first = history[0][1]
        if len(history[0][0].first.passes[0].terms) > 1:
            explanation = f"In the term {first.title}: {finding.explanation}"
            return Finding(finding.cause, explanation, fix=finding.fix), math.nan
        weight = first.even_weight
        return finding, weight * first.counts[0] if weight and first.term.classes else math.nan
    return None


def _per_rank(history: History) -> Finding | None:
    for _, series in history:
        ranks = sorted({part.rank for part in series.filled})
        own = [Series([part for part in series.parts if part.rank == rank]) for rank in ranks]
        shares = [(each.even_weight or math.nan) * each.counts[0] for each in own]
        if series.even_weight is None and all(is_near(each, shares[0]) for each in shares):
            explanation = "In both runs each rank divides by its own count, not by that of all."
            return Finding("per_rank_denominator", explanation)
    return None


def _miscount(history: History, everything: list[History]) -> Finding | None:
    if not all(series.even_weight for _, series in history):
        return None
    if all(is_counted(series.filled[0], series) for _, series in history):
        return None
    values = [denominator_of(series) for _, series in history]
    suspects = [_suspects(*each) for each in history]
    named = [
        name
        for name in suspects[0]
        if all(is_near(d, each.get(name, 0)) for d, each in zip(values, suspects, strict=True))
    ]
    shown = next((each for _, each in history if not is_counted(each.filled[0], each)))
    count, value = shown.counts[0], denominator_of(shown)
    is_a_coefficient = is_whole(max(value / count, count / value))
    if not ((named and not is_a_coefficient) or _follows_other_data(history, everything)):
        return None
    what = "cross-entropy sums over" if shown.term.classes else f"{shown.term.kind} has"
    text = f"In both runs the {what} {count:.6g} {'targets' if shown.term.classes else 'items'} "
    text += f"and is divided by {value:.6g}"
    text += f": {named[0]}." if named else ", which changes with the data but is not that count."
    return Finding("miscounted_denominator", text, fix=None if shown.term.classes else _FIX)


def denominator_of(series: Series) -> float:
    """The nearest to its count of those that it is divided by, since the rest is a coefficient."""
    part, count = series.filled[0], series.counts[0]
    whole = [each for each in (*_divisors(part), 1 / abs(part.got)) if is_whole(each)]
    return min(whole, key=lambda each: abs(math.log(each / count)), default=1 / abs(part.got))


def _follows_other_data(history: History, everything: list[History]) -> bool:
    """A constant may be meant, and so may a coefficient that follows a schedule."""
    values = [denominator_of(series) for _, series in history]
    counts = [series.counts[0] for _, series in history]
    is_a_count = all(
        is_whole(value) and 1 / _FARTHEST_COUNT < value / count < _FARTHEST_COUNT
        for value, count in zip(values, counts, strict=True)
    )
    rows = [series.rows for _, series in history]
    meant = [[1] * len(values), rows, *zip(*(each.counts for _, each in history), strict=False)]
    if _are_proportional(counts, rows) and not history[0][1].term.classes:
        # A detector divides its sum over all anchors by the boxes of its other term.
        meant += [[each.counts[0] for _, each in other] for other in everything]
    in_all = [1 / series.filled[0].got for _, series in history]
    return is_a_count and not any(
        _are_proportional(own, each) for own in (values, in_all) for each in meant
    )


def _are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    both = zip(first, second, strict=False)
    return len(first) == len(second) and all(is_near(a * second[0], b * first[0]) for a, b in both)


def is_whole(number: float) -> bool:
    return math.isfinite(number) and round(number) > 1 and is_near(number, round(number))


def _suspects(step: Step, series: Series) -> dict[str, float]:
    """These show even where every step has the same counts."""
    if not series.term.classes:
        return {}
    seen = Counter[str]()
    for forward in step.forwards:
        seen.update(forward["counts"])
    count = series.counts[0]
    return {
        "one more for each row, as counting before the shift gives": count + step.rows,
        "one less for each row, as shifting twice gives": count - step.rows,
        **seen,
    }


def constant_denominators(pairs: list[Pair]) -> list[str]:
    """No fault of the split, but worth a look."""
    first = [history[0][1] for history in histories(pairs)]
    return [
        f"In both runs the cross-entropy sums over {each.counts[0]:.6g} targets and is divided by "
        f"{1 / each.even_weight:.6g}. The split does not change that; check that it is meant."
        for each in first
        if len(first) == 1
        and each.term.classes
        and each.even_weight
        and not is_near(each.even_weight * each.counts[0], 1, 1e-4)
    ]
