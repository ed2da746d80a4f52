"""Whether the learning rate follows the same schedule in both runs."""

import math

from accum_bench.audit.pairs import Pair
from accum_bench.audit.records import Rates
from accum_impls.verify.faults import Finding

# Of the rate's change since it last turned. A schedule in the wrong unit is off by a half or more,
# and one whose length was rounded the other way by less.
_ROUNDED_LENGTH = 0.4
# Further on, a curve may be stretched by this much, and be off by that share of its peak.
_STRETCH, _APART_LATER = 1.3, 0.1


def differ(first: Rates, second: Rates) -> bool:
    both = zip(first, second, strict=False)
    return any(not math.isclose(a or 0, b or 0, rel_tol=1e-6) for a, b in both)


def wrong_schedule(pairs: list[Pair]) -> Finding | None:
    """`pairs` are one optimizer's. Its schedulers' outlook carries the curves on."""
    reference, accumulated = (step.first for step in pairs[-1].steps)
    curves = [
        [pair.steps[run].first.rates for pair in pairs] + share.outlook.tolist()
        for run, share in enumerate((reference, accumulated))
    ]
    for group in range(min(len(rates) for curve in curves for rates in curve[: len(pairs)])):
        due, got = ([rates[group] or 0.0 for rates in curve] for curve in curves)
        if (step := _first_astray(due, got, len(pairs))) is None:
            continue
        digits = next(n for n in range(3, 18) if f"{got[step]:.{n}g}" != f"{due[step]:.{n}g}")
        text = (
            f"At step {step + 1} the learning rate {'is' if step < len(pairs) else 'would be'} "
            f"{got[step]:.{digits}g}, and the reference's {due[step]:.{digits}g}."
        )
        if len(pairs) > 1 and reference.pace != accumulated.pace:
            text += f" Its scheduler steps {accumulated.pace} times for each optimizer step, "
            text += f"not {reference.pace}."
        return Finding("scheduler_units", text)
    return None


def _first_astray(due: list[float], got: list[float], seen: int) -> int | None:
    if len(due) > 1:
        for step in range(seen):
            if not _is_near(due, step, got[step]):
                return step
    step, allowed = seen, _APART_LATER * max(due)
    while (end := math.ceil(step * _STRETCH) + 2) <= len(due) and step < len(got):
        nearby = due[max(int(step / _STRETCH) - 1, 0) : end]
        if not min(nearby) - allowed <= got[step] <= max(nearby) + allowed:
            return step
        step += 1 + step // 50
    return None


def _is_near(due: list[float], step: int, rate: float) -> bool:
    """A schedule that is indexed by micro-batch is the same curve, less than a step apart."""
    before = due[step - 1] if step else 2 * due[0] - due[1]
    is_last = step + 1 == len(due)
    if is_last and math.isclose(rate, due[step], rel_tol=1e-3):
        return True
    # A cosine's second step down is three times its first.
    after = due[step] + 3 * (due[step] - before) if is_last else due[step + 1]
    margin = 1e-6 * max(abs(after - due[step]), abs(before - due[step]))
    around = (before, due[step], after)
    turn = step
    while turn and (due[turn] - due[turn - 1]) * (due[step] - due[step - 1]) > 0:
        turn -= 1
    allowed = max(_ROUNDED_LENGTH * abs(due[step] - due[turn]), 1e-6 * abs(due[step]))
    return min(around) + margin < rate < max(around) - margin or abs(rate - due[step]) <= allowed
