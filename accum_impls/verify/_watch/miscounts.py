"""A denominator that is the same for a whole window, and is not the count of its items."""

import math
from dataclasses import replace

from accum_impls.verify._diagnosis.evidence import over
from accum_impls.verify._faults import Finding
from accum_impls.verify._watch.case import (
    OWN_COUNT,
    Case,
    is_whole,
    table_of,
)
from accum_impls.verify._watch.window import Series

_FARTHEST_COUNT = 50  # times the right one, or as many times less


def miscount_in(case: Case) -> Finding | None:
    """A denominator that follows the data, and is not the count. A constant may be meant."""
    series, value = case.series, _denominator(case.series)
    term, counts = series.term, {name: n for name, n in series.counts.items() if n > 0}
    name = min(counts, key=lambda each: abs(math.log(counts[each] / (value or 1))), default="")
    name = name if name.startswith("count over") else next(iter(counts), "")
    count = counts.get(name, 1)
    if not (
        value and term["form"] == "sum" and 1 / _FARTHEST_COUNT < value / count < _FARTHEST_COUNT
    ):
        return None
    if series.is_near(value, count) or series.noise:
        return None
    text = f"The sum over {count:.6g} {'targets' if term['is_entropy'] else 'items'} is divided by "
    found = Finding(
        "miscounted_denominator", f"{text}{value:.6g}", table_of(series, series.weight * value)
    )
    surplus = {
        series.rows: "one more for each row, as counting before the shift gives",
        -series.rows: "one less for each row, as shifting twice gives",
    }
    steps = [each for each in (series, *case.history) if each.is_even and _denominator(each)]
    is_a_coefficient = is_whole(series, max(value / count, count / value))
    for extra, hint in surplus.items() if term["is_entropy"] and not is_a_coefficient else ():
        sign = 1 if extra > 0 else -1
        if all(e.is_near(_denominator(e), e.count + sign * e.rows) for e in steps):
            return replace(found, explanation=f"{found.explanation}: {hint}.")
    meant = (
        [1.0] * len(steps),
        [each.rows for each in steps],
        [each.counts.get(name, 0) for each in steps],
    )
    for values in ([_denominator(each) for each in steps], [1 / each.weight for each in steps]):
        for numbers in meant:
            ratios = [over(a, b) for a, b in zip(values, numbers, strict=True)]
            if not ratios or (min(ratios) and series.is_near(min(ratios), max(ratios))):
                return None
    if not term["has_targets"] or any(e.count % _denominator(e) == 0 for e in steps):
        return None
    text = f"{found.explanation}, which changes with the data but is not that count."
    return replace(found, explanation=text, fix=None if term["is_entropy"] else OWN_COUNT)


def _denominator(series: Series) -> float:
    """The nearest to its count of those that it is divided by, since the rest is a coefficient."""
    whole = [e for e in (*series.term["divisors"], over(1, series.weight)) if is_whole(series, e)]
    return min(whole, key=lambda each: abs(math.log(each / max(series.count, 1))), default=0.0)
