"""Whether the learning rate follows the same schedule in both runs."""

import math

import torch
from torch import Tensor

from accum_bench.audit.analysis.records import Rates, Run
from accum_bench.audit.analysis.step_pairs import Pair
from accum_impls.bench_api import Finding

# Of the rate's change since it last turned. A schedule in the wrong unit is off by a half or more,
# and one whose length was rounded the other way by less.
_ROUNDED_LENGTH = 0.4
# Further on, a curve may be stretched by this much, and be off by that share of its peak.
_STRETCH, _APART_LATER = 1.3, 0.1
_CLOSELY_SEEN = 3


def _differ(first: Rates, second: Rates) -> bool:
    both = zip(first, second, strict=False)
    return any(not math.isclose(a or 0, b or 0, rel_tol=1e-6) for a, b in both)


def remarks(pairs: list[Pair]) -> list[str]:
    if not any(_differ(*(step.first.rates for step in pair.steps)) for pair in pairs):
        return []
    return [
        "The learning rates differ a little, as when a schedule is indexed by micro-batch, or its "
        "length is rounded another way."
    ]


def wrong_schedule(reference: Run, accumulated: Run, pairs: list[Pair]) -> Finding | None:
    """`pairs` are one optimizer's. Its schedulers' outlook carries the curves on."""
    theirs, ours = (step.first for step in pairs[min(1, len(pairs) - 1)].steps)
    curves = [run.curves.get(theirs.optimizer, {}).get("lr") for run in (reference, accumulated)]
    if curves[0] is None or curves[1] is None:
        return None
    if (found := first_difference(curves[0], curves[1], pairs)) is None:
        return None
    step, due, got = found
    digits = next(n for n in range(3, 18) if f"{got:.{n}g}" != f"{due:.{n}g}")
    text = (
        f"At step {step + 1} the learning rate {'is' if step < pairs[-1].number else 'would be'} "
        f"{got:.{digits}g}, and the reference's {due:.{digits}g}."
    )
    if len(pairs) > 1 and theirs.pace != ours.pace:
        text += f" Its scheduler steps {ours.pace} times for each optimizer step, "
        return Finding("scheduler_units", text + f"not {theirs.pace}.")
    length = min(map(len, curves))  # type: ignore[arg-type]
    if due and torch.allclose(curves[1][:length] * due, curves[0][:length] * got, atol=0):
        fix = "Set the rate from the whole batch, or from neither k nor the micro-batch's size."
        return Finding("optimizer_settings", f"{text} That factor holds at every step.", fix=fix)
    return Finding("scheduler_units", text)


def first_difference(
    theirs: Tensor, ours: Tensor, pairs: list[Pair]
) -> tuple[int, float, float] | None:
    """The step, the due value and the other one. A curve has a column for each group."""
    seen = min(sum(pair.number == index for index, pair in enumerate(pairs, 1)), _CLOSELY_SEEN)
    for due, got in zip(theirs.T.tolist(), ours.T.tolist(), strict=False):
        if (step := _first_astray(due, got, seen)) is not None:
            return step, due[step], got[step]
    return None


def _first_astray(due: list[float], got: list[float], seen: int) -> int | None:
    if len(due) == 1:  # one step cannot tell a shifted schedule from another rate
        return None
    if min(due) == max(due) and min(got) == max(got):
        return None if math.isclose(due[0], got[0], rel_tol=1e-6) else 0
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
