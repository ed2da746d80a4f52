"""A fault that a script's own clipping hides, by giving both runs' gradients one length."""

import math

from accum_bench.audit.analysis.step_pairs import TOLERANCE, Pair
from accum_impls.bench_api import Finding, multiple, same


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
