"""From a subject and its windows to a verdict: logic first, in float64, and then rounding."""

import math
from dataclasses import replace

import torch

from accum_impls.verify._comparison import Comparison
from accum_impls.verify._diagnosis import diagnose
from accum_impls.verify._diagnosis.evidence import Seen
from accum_impls.verify._errors import RanksStuckError, StrategyRaisedError
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.float64 import Widening
from accum_impls.verify._oracle import FullBatch
from accum_impls.verify._precision import callers_autocast_off, coarsest
from accum_impls.verify._rounding import judge_rounding
from accum_impls.verify._session import Observation, Session
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Subject, Twin
from accum_impls.verify._verdict import Verdict, percent, verdict_of


def examine(
    subject: Subject,
    layouts: list[Layout],
    *,
    with_diagnosis: bool = True,
    with_rounding: bool = True,
) -> Verdict:
    """Without diagnosis, a wrong gradient is only told apart from one that is not finite."""
    try:
        with callers_autocast_off(subject.device):
            return subject.control.agree(_examine(subject, layouts, with_diagnosis, with_rounding))
    except RanksStuckError as error:
        return verdict_of(Finding("hang", str(error)))


def _examine(
    subject: Subject, layouts: list[Layout], with_diagnosis: bool, with_rounding: bool
) -> Verdict:
    twin = subject.for_logic()
    oracles = {layout: twin.full_batch(layout) for layout in dict.fromkeys(layouts)}
    for layout in oracles:
        if not all(each.isfinite().all() for each in oracles[layout].gradient.values()):
            return verdict_of(_without_oracle(subject, layout))
    seen = _watch(twin, layouts, oracles)
    narrower = _narrower_than_weights(subject, twin.widening)
    del twin
    if wrong := next((each for each in seen if not each.is_right), None):
        del oracles
        comparison = wrong.observation.comparison
        finding = Finding("unexplained" if math.isfinite(comparison.error) else "non_finite", "")
        if with_diagnosis:
            finding = diagnose(subject, seen)
        return verdict_of(finding, comparison, 10 * subject.noise)
    logic = seen[-1].observation.comparison
    if obstacle := _obstacle_to_a_pass(subject):
        return verdict_of(obstacle, logic, 10 * subject.noise)
    layout, oracle = layouts[-1], oracles[layouts[-1]]
    if narrower:
        rounded = Session(Twin(subject, Widening(narrower))).observe_without_overflow(
            layout, oracle.gradient
        )
        if not _is_right(subject, rounded):
            explanation = (
                f"The logic is right, but the strategy rounds to {coarsest(narrower)}, which is "
                f"narrower than the {subject.weight_precision} parameters."
            )
            return verdict_of(Finding("precision_loss", explanation), rounded.comparison)
    verdict = judge_rounding(subject, layout, oracle, logic) if with_rounding else Verdict("pass")
    return _beyond_the_given_weights(verdict, logic) if verdict and subject.nudge else verdict


def _beyond_the_given_weights(passed: Verdict, logic: Comparison) -> Verdict:
    """A gradient that is zero there too is zero in training, or this batch does not reach it."""
    idle = [name for name, norm in logic.right_norms.items() if norm == 0]
    if len(idle) == len(logic.right_norms):
        explanation = (
            "The batch's gradient is zero, also at other weights, so any loop would match it."
        )
        return verdict_of(Finding("not_exercised", explanation), logic)
    if not idle:
        return passed
    more = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
    note = (
        f"This batch gives no gradient to {idle[0]}{more}. None and zeros both pass there, though "
        "an optimizer skips None, and applies weight decay and momentum with zeros."
    )
    return replace(passed, notes=(*passed.notes, note))


def _watch(twin: Twin, layouts: list[Layout], oracles: dict[Layout, FullBatch]) -> list[Seen]:
    session, seen = Session(twin), list[Seen]()
    for layout in layouts:
        oracle = oracles[layout]
        try:
            observation = session.observe(layout, oracle.gradient)
        except StrategyRaisedError:
            if all(each.is_right for each in seen):
                raise
            break  # DDP complains of a bad window only in the next one
        is_right = _is_right(twin.subject, observation)
        seen.append(Seen(layout, observation, is_right, sketch(oracle.gradient), oracle.loss))
    return seen


def _is_right(subject: Subject, observation: Observation) -> bool:
    return subject.judge(observation.comparison) != "fail"


def _narrower_than_weights(subject: Subject, widening: Widening | None) -> set[torch.dtype]:
    return subject.control.agree(widening.narrower_than(subject.trained) if widening else set())


def _without_oracle(subject: Subject, layout: Layout) -> Finding:
    empty = " It has no targets." if not any(subject.counts(layout.parts).values()) else ""
    return Finding(
        "poor_baseline",
        f"The full batch's own gradient is not finite, so there is nothing to compare with.{empty}",
        fix="Mend the loss or choose another batch.",
    )


def _obstacle_to_a_pass(subject: Subject) -> Finding | None:
    if subject.is_random:
        return Finding(
            "randomness",
            "Each micro-batch got its right weight, but even with dropout off the loss changes "
            "from pass to pass, so it cannot be compared with the full batch's.",
        )
    if subject.without_float64:
        return Finding(
            "poor_baseline",
            f"The gradient matches the full batch's in {subject.without_float64}, but without "
            f"float64 a fault of less than {percent(subject.noise)} cannot be ruled out.",
            fix="For a proof, check a version of the model that runs in float64.",
        )
    return None
