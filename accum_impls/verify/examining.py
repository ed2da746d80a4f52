"""From a subject and its windows to a verdict: logic first, in float64, and then rounding."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from accum_impls.verify.comparison import Comparison, compare
from accum_impls.verify.diagnosis import diagnose
from accum_impls.verify.diagnosis.evidence import Seen
from accum_impls.verify.errors import RanksStuckError, StrategyRaisedError
from accum_impls.verify.faults import FIXES, Finding
from accum_impls.verify.float64 import Widening
from accum_impls.verify.layout import Layout
from accum_impls.verify.observing import Observation, Session
from accum_impls.verify.oracle import FullBatch
from accum_impls.verify.precision import callers_autocast_off, coarsest
from accum_impls.verify.sketch import sketch
from accum_impls.verify.subject import Subject, Twin
from accum_impls.verify.tolerance import USABLE_BASELINE, Distance, accumulator_used, tolerance_used
from accum_impls.verify.verdict import Verdict, percent

_UNDECIDED = ("randomness", "poor_baseline")
_FLOAT64_ROUNDING = 1e-12
_LOST_TO_THE_CACHE = Finding(
    "gradients_lost",
    "The gradient is right with autocast around each forward pass, and wrong with autocast around "
    "the window. Under FSDP2, the gradient of a weight whose cast is cached comes too late.",
    fix="Put autocast around each forward pass, or give it cache_enabled=False.",
)


def examine(subject: Subject, layouts: list[Layout], *, with_diagnosis: bool = True) -> Verdict:
    """Without diagnosis, a wrong gradient is only told apart from one that is not finite."""
    try:
        with callers_autocast_off(subject.device):
            return subject.peers.agree(_examine(subject, layouts, with_diagnosis))
    except RanksStuckError as error:
        return verdict_of(Finding("hang", str(error)))


def verdict_of(
    finding: Finding, comparison: Comparison | None = None, floor: float = 1e-9
) -> Verdict:
    verdict = Verdict(
        "inconclusive" if finding.cause in _UNDECIDED else "fail",
        finding.cause,
        explanation=finding.explanation,
        fix=finding.fix or FIXES[finding.cause],
        weights=finding.weights,
        layer=finding.layer,
    )
    return verdict if comparison is None else _with_figures(verdict, comparison, floor)


def _examine(subject: Subject, layouts: list[Layout], with_diagnosis: bool) -> Verdict:
    twin = subject.for_logic()
    oracles = {layout: twin.full_batch(layout) for layout in dict.fromkeys(layouts)}
    for layout, oracle in oracles.items():
        if not all(each.isfinite().all() for each in oracle.gradient.values()):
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
    return _judge_rounding(subject, layout, oracle, logic)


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
    return observation.comparison.is_within(subject.negligible, subject.noise)


def _narrower_than_weights(subject: Subject, widening: Widening | None) -> set[torch.dtype]:
    finest = max(torch.finfo(p.dtype).eps for p in subject.model.parameters() if p.requires_grad)
    requested = widening.requested if widening else set()
    return subject.peers.agree({each for each in requested if torch.finfo(each).eps > finest})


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


def _judge_rounding(
    subject: Subject, layout: Layout, oracle: FullBatch, logic: Comparison
) -> Verdict:
    twin = subject.as_it_is()
    baseline = _distance_of(subject, lambda: twin.full_batch(layout), oracle)
    weights = (each.dtype for each in subject.model.parameters() if each.requires_grad)
    precision = coarsest([*weights, *twin.dtypes])
    observed = Session(twin).observe_without_overflow(layout, oracle.gradient).comparison
    if not baseline.relative <= USABLE_BASELINE:
        explanation = (
            f"The logic is exact, but in {precision} the full batch itself is off by "
            f"{percent(baseline.relative)}, so rounding cannot be judged."
        )
        return verdict_of(Finding("poor_baseline", explanation), observed)
    floor = _FLOAT64_ROUNDING * logic.distance.oracle_norm
    errors = logic.distance.by_parameter
    accepted = Distance({name: error + floor for name, error in errors.items()}, 0)
    used = tolerance_used(observed.distance, baseline, precision, accepted)
    sums_in_16_bits = subject.weight_precision in ("bf16", "fp16")
    if sums_in_16_bits or not used <= 1:
        del twin
        twin = subject.as_it_is()
        plain = _distance_of(subject, lambda: twin.summed_over(layout.micro_batches), oracle)
        # One ReLU or routing decision that rounds the other way in a smaller batch can put correct
        # code past the tolerance. It does the same to plain PyTorch on the same micro-batches.
        if plain.relative <= USABLE_BASELINE:
            used = min(used, tolerance_used(observed.distance, plain, precision, accepted))
        if sums_in_16_bits:
            used = max(used, accumulator_used(observed.distance, [baseline, plain]))
    if used <= 1:
        explanation = (
            f"The gradient equals the full batch's: off by {percent(logic.error)} in float64, and "
            f"by {percent(observed.error)} in {precision}, which is {used:.0%} of the tolerance."
        )
        return _with_figures(Verdict("pass", explanation=explanation), logic, 1e-9)
    if subject.autocast_around_window and subject.autocast != "fp32" and subject.wrap:
        del twin
        if _judge_rounding(replace(subject, autocast_around_window=False), layout, oracle, logic):
            return verdict_of(_LOST_TO_THE_CACHE, observed)
    how_far = f"is {used:,.1f} times the tolerance" if math.isfinite(used) else "overflows"
    explanation = (
        f"The logic is exact in float64, but in {precision} the error {how_far}. The full batch "
        f"is off by only {percent(baseline.relative)}."
    )
    return verdict_of(Finding("precision_loss", explanation), observed)


def _distance_of(subject: Subject, run: Callable[[], FullBatch], oracle: FullBatch) -> Distance:
    return subject.peers.agree(compare(run().gradient, oracle.gradient).distance)


def _with_figures(verdict: Verdict, comparison: Comparison, floor: float) -> Verdict:
    return replace(
        verdict,
        error=comparison.error,
        scale=comparison.scale,
        angle=comparison.angle,
        worst_parameters=comparison.worst(floor),
    )
