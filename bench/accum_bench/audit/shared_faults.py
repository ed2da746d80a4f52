"""Faults that are left when the two runs' gradients agree at every step."""

import math
from collections import Counter
from dataclasses import dataclass

from accum_bench.audit.pairs import TOLERANCE, Pair
from accum_bench.audit.pieces import target_weights
from accum_bench.audit.records import Step, whole
from accum_impls.verify.diagnosis.evidence import multiple, same
from accum_impls.verify.faults import Finding

_COUNTS_AGREE = 2e-5


@dataclass(frozen=True)
class Denominator:
    """What a step's summed cross-entropy was divided by, and the targets that it sums over."""

    value: float
    count: float
    rows: int
    suspects: dict[str, float]

    @property
    def is_right(self) -> bool:
        return math.isclose(self.value, self.count, rel_tol=5 * _COUNTS_AGREE)

    def equals(self, number: float) -> bool:
        return math.isclose(self.value, number, rel_tol=_COUNTS_AGREE)


def denominator_of(step: Step) -> Denominator | None:
    share = step.first
    is_clipped = any(clip["bites"] for clip in share.clips)
    weights = target_weights(step, whole(share.unclipped if is_clipped else share.at_step))
    if weights is None or any(len(each.cross_entropies) != 1 for each in step.passes):
        return None
    count, used = sum(each for each, _ in weights), [weight for each, weight in weights if each]
    if not (used and min(used) > 0 and math.isclose(min(used), max(used), rel_tol=_COUNTS_AGREE)):
        return None
    seen = Counter[str]()
    for each in step.passes:
        for forward in each.forwards:
            seen.update(forward["counts"])
    suspects = {
        "one more for each row, as counting before the shift gives": count + step.rows,
        "one less for each row, as shifting twice gives": count - step.rows,
        **seen,
    }
    return Denominator(1 / used[0], count, step.rows, suspects)


def miscount(pairs: list[Pair]) -> tuple[Finding, float] | None:
    """With the factor on the gradient. Dividing by a constant or by the rows may be meant."""
    found = [denominator_of(pair.accumulated) for pair in pairs]
    known = [each for each in found if each is not None]
    wrong = [each for each in known if not each.is_right]
    if not wrong or len(known) < len(found):
        return None
    first = wrong[0]
    ratio = max(first.value / first.count, first.count / first.value)
    is_a_coefficient = abs(ratio - round(ratio)) < 5 * _COUNTS_AGREE * ratio
    if is_a_coefficient or all(each.equals(each.rows) for each in known):
        return None
    for suspect in first.suspects:
        if all(each.equals(each.suspects.get(suspect, 0)) for each in known):
            explanation = (
                f"In both runs the cross-entropy sums over {first.count:.6g} targets and is "
                f"divided by {first.value:.0f}: {suspect}."
            )
            return Finding("miscounted_denominator", explanation), first.count / first.value
    return None


def hidden_by_clipping(pairs: list[Pair]) -> tuple[Finding, float] | None:
    """A script's own clipping makes any two parallel gradients equal."""
    shares = [step.first for pair in pairs for step in pair.steps]
    norm = float(f"{shares[0].norm:.2g}")
    if any(
        each.clips or not math.isclose(each.norm, norm, rel_tol=2e-5, abs_tol=2e-6)
        for each in shares
    ):
        return None
    right, observed = (step.summed_passes() for step in pairs[0].steps)
    if right is None or observed is None or same(observed, right, TOLERANCE):
        return None
    factor = multiple(observed, right, TOLERANCE) or math.nan
    reference, accumulated = (step.split.accum_steps for step in pairs[0].steps)
    seen = f"The script's own code scales the gradient to a norm of {norm:g}. Before that it is "
    seen += f"× {factor:.4g} the reference's"
    if all(each.rewrites == 1 for each in shares):
        named = {"not_divided": accumulated / reference, "divided_twice": reference / accumulated}
        for cause, expected in named.items():
            if math.isclose(factor, expected, rel_tol=TOLERANCE):
                return Finding(cause, f"{seen}."), factor
    fix = "Clip with torch.nn.utils.clip_grad_norm_, or turn clipping off for the audit."
    doubt = ", which is right only if the script also divides it."
    return Finding("poor_baseline", seen + doubt, fix=fix), math.nan
