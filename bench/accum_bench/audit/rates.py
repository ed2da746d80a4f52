"""Whether the learning rate follows the same schedule in both runs."""

import math

from accum_bench.audit.pairs import Pair
from accum_bench.audit.records import Rates
from accum_impls.verify.faults import Finding

# Of the rate's change so far. A schedule in the wrong unit is off by a half or more, and one whose
# length was rounded the other way by less.
_ROUNDED_LENGTH = 0.4
_APART_LATER = 0.1


def differ(first: Rates, second: Rates) -> bool:
    return any(not math.isclose(a, b, rel_tol=1e-6) for a, b in _both(first, second))


def wrong_schedule(pairs: list[Pair]) -> Finding | None:
    """`pairs` are one optimizer's."""
    start = pairs[0].reference.first.rates
    paces = [step.first.pace for step in pairs[-1].steps]
    how = ""
    if len(pairs) > 1 and paces[0] != paces[1]:
        how = f" Its scheduler steps {paces[1]} times for each optimizer step, not {paces[0]}."
    for pair in pairs:
        right, got = (step.first.rates for step in pair.steps)
        for (due, rate), (_, first) in zip(_both(right, got), _both(right, start), strict=False):
            if abs(rate - due) > max(_ROUNDED_LENGTH * abs(due - first), 1e-6 * abs(due)):
                text = f"At {pair.label} the learning rate is {rate:.4g}, and the reference's"
                return Finding("scheduler_units", f"{text} {due:.4g}.{how}")
    if how and not differ(start, pairs[-1].reference.first.rates):
        return _wrong_later(pairs[-1], how)
    return None


def _wrong_later(pair: Pair, how: str) -> Finding | None:
    """A schedule that is flat for now, such as StepLR."""
    reference, accumulated = (step.first for step in pair.steps)
    highest = max(rate or 0 for rate in reference.rates)
    for later in sorted(reference.outlook.keys() & accumulated.outlook.keys()):
        for due, rate in _both(reference.outlook[later], accumulated.outlook[later]):
            if abs(rate - due) > _APART_LATER * highest:
                text = f"By step {pair.number + later} the learning rate would be {rate:.4g}, and "
                return Finding("scheduler_units", f"{text}the reference's {due:.4g}.{how}")
    return None


def _both(first: Rates, second: Rates) -> list[tuple[float, float]]:
    return [(a or 0.0, b or 0.0) for a, b in zip(first, second, strict=False)]
