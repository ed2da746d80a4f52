"""How far a gradient may be from the oracle's, and the verdict that follows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from accum_impls.verify.precision import UNIT_ROUNDOFF, Gradient, Precision

Ruling = Literal["pass", "fail", "inconclusive"]

# A factor of 2 raises false alarms on correct code.
_FACTOR = 4
# In float64 correct code is within about 1e-15. Between these two bounds lies the rounding of an
# fp32 step hidden in the model, which cannot be told from a very small fault.
EXACT_IN_FLOAT64 = 1e-10
WRONG_IN_FLOAT64 = 1e-5
# Four times a larger error would let almost any gradient through.
USABLE_BASELINE = 0.1
# A bf16 sum of a few dozen micro-batches stays below this, and one of a few hundred does not.
_HARMLESS_IN_16_BITS = 0.01


@dataclass(frozen=True)
class Distance:
    """The L2 distance from the oracle's gradient for each parameter, and the oracle's norm."""

    by_parameter: Mapping[str, float]
    oracle_norm: float

    @property
    def relative(self) -> float:
        return ratio(math.hypot(*self.by_parameter.values()), self.oracle_norm)


def distance(gradient: Gradient, oracle: Gradient) -> Distance:
    by_parameter, norms = {}, []
    for name, right in oracle.items():
        right = right.to(gradient[name].device)
        by_parameter[name] = (gradient[name].double() - right).norm().item()
        norms.append(right.norm().item())
    return Distance(by_parameter, math.hypot(*norms))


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


def judge(
    float64_error: float, used: float | None, baseline_error: float | None
) -> tuple[Ruling, str]:
    """The verdict and, if it needs one, the reason. None stands for a check that did not finish.

    Logic is judged in float64, where rounding cannot hide a fault; rounding is judged apart.
    """
    if not float64_error <= WRONG_IN_FLOAT64:
        return "fail", ""
    if float64_error > EXACT_IN_FLOAT64:
        return "inconclusive", f"off by {float64_error:.0e} in float64: rounding or a tiny fault"
    if used is None or baseline_error is None:
        return "inconclusive", "exact in float64, but its rounding was not checked"
    if not baseline_error <= USABLE_BASELINE:
        return "inconclusive", "exact in float64, but in this precision the full batch is far off"
    if math.isinf(used):
        return "fail", "exact in float64, but not finite in its own precision"
    if not used <= 1:
        # One ReLU or routing decision that rounds the other way does this to correct code.
        return "inconclusive", f"exact in float64, but rounding is {used:.2g} times the tolerance"
    return "pass", ""


def ratio(error: float, allowed: float) -> float:
    if error == 0:
        return 0.0
    return error / allowed if math.isfinite(error) and allowed > 0 else math.inf
