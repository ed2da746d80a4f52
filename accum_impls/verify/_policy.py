"""What passes and what fails. Every command takes its verdict from here.

Wherever it can be measured, the same line divides them: a gradient that is off by more than 1e-6
for any reason but rounding is wrong. The functions differ only in what was measured.
"""

import math
from typing import Literal, NamedTuple

from accum_impls.verify._comparison import Comparison, Distance, ratio
from accum_impls.verify._precision import UNIT_ROUNDOFF, Precision

Ruling = Literal["pass", "fail", "inconclusive"]

# In float64 correct code is within about 1e-15.
EXACT_IN_FLOAT64 = 1e-10
# It admits an epsilon in a denominator. fp32 could hardly show less, so no command can fail less.
NEGLIGIBLE = 1e-6
# A step that stays in fp32 inside a float64 model moves its gradient by less than this.
MOST_FROM_AN_FP32_STEP = 1e-5
# And so does a ReLU or a router that rounds the other way.
_MOST_FROM_A_KINK = 0.02
# Rounding without a kink, in fp32, whatever the baseline.
_MOST_IN_FP32 = 1e-4
# Four times a larger error would let almost any gradient through.
_USABLE_BASELINE = 0.1
# A factor of 2 raises false alarms on correct code.
_FACTOR = 4
# A bf16 sum of a few dozen micro-batches stays below this, and one of a few hundred does not.
_HARMLESS_IN_16_BITS = 0.01

# Between two runs, each with its own rounding. In fp32 correct scripts agree to about 2e-7.
_BETWEEN_RUNS: dict[Precision, float] = {
    "fp64": NEGLIGIBLE,
    "fp32": 2 * NEGLIGIBLE,
    "bf16": 0.1,
    "fp16": 0.1,
}
# Of the whole gradient's norm, for a parameter whose own gradient is nearly zero.
_FLOOR_BETWEEN_RUNS = 0.1
_WORTH_A_RERUN = 0.05


class Judgement(NamedTuple):
    verdict: Ruling
    reason: str = ""


def judge_logic(
    error: float, worst: float = 0, *, adds_up: bool = True, is_float64_model: bool = False
) -> Judgement:
    """A run in float64 against the oracle, where rounding cannot hide a fault.

    `worst` is from `worst_error`. `adds_up` is False if plain PyTorch misses the oracle as well
    when it takes the rows apart.
    """
    negligible = EXACT_IN_FLOAT64 if is_float64_model else NEGLIGIBLE
    if error <= EXACT_IN_FLOAT64 or (error <= negligible and worst <= negligible):
        return Judgement("pass")
    if not adds_up and error <= MOST_FROM_AN_FP32_STEP:
        return Judgement("inconclusive", f"off by {error:.0e} in float64: rounding or a tiny fault")
    return Judgement("fail")


def worst_error(comparison: Comparison) -> float:
    """Each parameter against its own norm, since a router can be far off in a close whole."""
    floor = EXACT_IN_FLOAT64 * comparison.distance.oracle_norm
    return max(
        0 if error <= floor else ratio(error - floor, comparison.right_norms[name])
        for name, error in comparison.distance.by_parameter.items()
    )


def is_only_an_epsilon(comparison: Comparison, count: float, *, is_float64_model: bool) -> bool:
    """For generated cases, whose tiny counts magnify an epsilon in a denominator."""
    epsilon = EXACT_IN_FLOAT64 if is_float64_model else NEGLIGIBLE
    return comparison.is_within(epsilon / min(count, 1), EXACT_IN_FLOAT64)


def judge_rounding(
    used: float | None, baseline_error: float | None, *, has_second_baseline: bool = False
) -> Judgement:
    """A run in the real precision, whose logic is exact. None stands for a missing check.

    One ReLU or routing decision that rounds the other way in a smaller batch can put correct code
    past the tolerance. It does the same to the second baseline: plain PyTorch on the same
    micro-batches.
    """
    if used is None or baseline_error is None:
        return Judgement("inconclusive", "exact in float64, but its rounding was not checked")
    if not is_usable(baseline_error):
        reason = "exact in float64, but in this precision the full batch is far off"
        return Judgement("inconclusive", reason)
    if used <= 1:
        return Judgement("pass")
    if not math.isfinite(used):
        return Judgement("fail", "exact in float64, but not finite in its own precision")
    reason = f"exact in float64, but rounding is {used:.2g} times the tolerance"
    return Judgement("fail" if has_second_baseline else "inconclusive", reason)


def judge_in_fp32(
    error: float, used: float, baseline_error: float, *, has_pattern: bool | None
) -> Ruling:
    """A run in fp32 against the oracle, for a framework that cannot be run in float64.

    `has_pattern` says whether the difference has a form that rounding lacks, such as other weights
    for the rows. It is None if nobody looked.
    """
    if used <= 1 and error <= _MOST_IN_FP32 and is_usable_in_fp32(baseline_error):
        return "pass"
    if has_pattern and not error <= max(NEGLIGIBLE, _FACTOR * baseline_error):
        return "fail"
    from_rounding = _MOST_IN_FP32 if has_pattern is None else _MOST_FROM_A_KINK
    return "inconclusive" if error <= max(from_rounding, 100 * baseline_error) else "fail"


def judge_two_runs(
    comparison: Comparison, width: Precision, *, has_pattern: bool = False
) -> Literal["pass", "fail", "needs_float64"]:
    """One run against another in the same `width`, with no oracle and no baseline.

    Sixteen bits hide a small fault, so they never give a pass.
    """
    tolerance, floor = tolerance_between_runs(width)
    is_narrow = width in ("bf16", "fp16")
    if comparison.error <= tolerance and (not is_narrow or comparison.is_within(tolerance, floor)):
        return "needs_float64" if is_narrow else "pass"
    if width == "fp64" or has_pattern or not math.isfinite(comparison.error):
        return "fail"
    return "needs_float64" if is_narrow or comparison.error < _WORTH_A_RERUN else "fail"


def tolerance_between_runs(width: Precision) -> tuple[float, float]:
    """The arguments of `Comparison.is_within`."""
    return _BETWEEN_RUNS[width], _FLOOR_BETWEEN_RUNS * _BETWEEN_RUNS[width]


def noise_in(precision: Precision) -> float:
    """The relative difference that rounding alone can make when logic is judged in `precision`."""
    if precision == "fp64":
        return EXACT_IN_FLOAT64
    return max(_MOST_IN_FP32, 16 * UNIT_ROUNDOFF[precision])


def is_usable(baseline_error: float) -> bool:
    return baseline_error <= _USABLE_BASELINE


def is_usable_in_fp32(baseline_error: float) -> bool:
    """Where it has to vouch for the logic too."""
    return baseline_error <= _USABLE_BASELINE / 100


def tolerance_used(
    observed: Distance, baseline: Distance, precision: Precision, accepted: Distance | None = None
) -> float:
    """The worst parameter's distance ÷ its tolerance; at most 1 is within tolerance.

    Parameter p may be off by 4 · (baseline_p + u · ‖oracle‖), where the baseline is the plain
    full batch in the same precision. The floor uses the whole gradient's norm because some true
    gradients, such as a key bias's, are zero. `accepted` is a distance that is known not to be
    rounding and has been judged already.
    """
    floor = UNIT_ROUNDOFF[precision] * observed.oracle_norm
    known = accepted.by_parameter if accepted else {}
    return max(
        ratio(error, _FACTOR * (baseline.by_parameter[name] + floor) + known.get(name, 0))
        for name, error in observed.by_parameter.items()
    )


def accumulator_used(observed: Distance, baselines: list[Distance]) -> float:
    """The same for the whole gradient, which is where a 16-bit running sum shows first.

    It loses a little in every parameter, and each parameter's floor would let that through.
    """
    allowed = _FACTOR * max(baseline.relative for baseline in baselines)
    return ratio(observed.relative, max(allowed, _HARMLESS_IN_16_BITS))
