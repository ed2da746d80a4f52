"""Judges the gradient in its real dtype, once its logic has been found exact."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from accum_impls.verify import _policy
from accum_impls.verify._comparison import Comparison, Distance, compare
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout
from accum_impls.verify._oracle import FullBatch
from accum_impls.verify._policy import accumulator_used, tolerance_used
from accum_impls.verify._precision import Precision, coarsest
from accum_impls.verify._session import Session
from accum_impls.verify._subject import Subject
from accum_impls.verify._verdict import Verdict, percent, verdict_of, with_figures

_FLOAT64_ROUNDING = 1e-12
_LOST_TO_THE_CACHE = Finding(
    "gradients_lost",
    "The gradient is right with autocast around each forward pass, and wrong with autocast around "
    "the window. Under FSDP2, the gradient of a weight whose cast is cached comes too late.",
    fix="Put autocast around each forward pass, or give it cache_enabled=False.",
)


def judge_rounding(
    subject: Subject, layout: Layout, oracle: FullBatch, logic: Comparison
) -> Verdict:
    twin = subject.as_it_is()
    baseline = _distance_of(subject, lambda: twin.full_batch(layout), oracle)
    weights = (each.dtype for each in subject.trained)
    precision = coarsest([*weights, *twin.dtypes])
    observed = Session(twin).observe_without_overflow(layout, oracle.gradient).comparison
    computed_in = subject.control.agree(coarsest([torch.float64, *twin.dtypes]))
    if computed_in in ("bf16", "fp16") and precision in ("fp32", "fp64"):
        # Mixed precision of the strategy's or the wrapper's own is a choice, and no fault.
        del twin
        return _in_mixed_precision(subject, layout, oracle, logic, observed, computed_in)
    if not _policy.is_usable(baseline.relative):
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
        if _policy.is_usable(plain.relative):
            used = min(used, tolerance_used(observed.distance, plain, precision, accepted))
        if sums_in_16_bits:
            used = max(used, accumulator_used(observed.distance, [baseline, plain]))
    if _policy.judge_rounding(used, baseline.relative, has_second_baseline=True).verdict == "pass":
        return _passed(logic, observed, precision, used)
    if subject.autocast_around_window and subject.autocast != "fp32" and subject.wrap:
        del twin
        if judge_rounding(replace(subject, autocast_around_window=False), layout, oracle, logic):
            return verdict_of(_LOST_TO_THE_CACHE, observed)
    how_far = f"is {used:,.1f} times the tolerance" if math.isfinite(used) else "overflows"
    explanation = (
        f"The logic is exact in float64, but in {precision} the error {how_far}. The full batch "
        f"is off by only {percent(baseline.relative)}."
    )
    return verdict_of(Finding("precision_loss", explanation), observed)


def _in_mixed_precision(
    subject: Subject,
    layout: Layout,
    oracle: FullBatch,
    logic: Comparison,
    observed: Comparison,
    precision: Precision,
) -> Verdict:
    twin = replace(subject, autocast=precision).as_it_is()
    baseline = _distance_of(subject, lambda: twin.full_batch(layout), oracle)
    used = tolerance_used(observed.distance, baseline, precision)
    note = (
        f"The strategy or the wrapper runs the model in {precision}, so autocast is the baseline."
    )
    if _policy.judge_rounding(used, baseline.relative).verdict == "pass":
        return replace(_passed(logic, observed, precision, used), notes=(note,))
    explanation = (
        f"The logic is exact. In {precision} it is off by {percent(observed.error)}, and the "
        f"baseline by {percent(baseline.relative)}, but that rounds in other places."
    )
    return replace(verdict_of(Finding("poor_baseline", explanation), observed), notes=(note,))


def _passed(logic: Comparison, observed: Comparison, precision: Precision, used: float) -> Verdict:
    explanation = (
        f"The gradient equals the full batch's: off by {percent(logic.error)} in float64, and by "
        f"{percent(observed.error)} in {precision}, which is {used:.0%} of the tolerance."
    )
    return with_figures(Verdict("pass", explanation=explanation), logic, 1e-9)


def _distance_of(subject: Subject, run: Callable[[], FullBatch], oracle: FullBatch) -> Distance:
    return subject.control.agree(compare(run().gradient, oracle.gradient).distance)
