"""What the optimizer makes of a gradient: SGD's rate as part of it, and the other settings."""

import math
from dataclasses import replace

from accum_bench.audit.analysis import learning_rates
from accum_bench.audit.analysis.records import Run, Share, Step, whole
from accum_bench.audit.analysis.step_pairs import TOLERANCE, Pair
from accum_impls.bench_api import Finding, over

_SGD = "torch.optim.sgd.SGD"
_HARMLESS_LIMIT = 1000  # times the gradient's norm: such a call only logs it


def at_the_references_rate(reference: Run, accumulated: Run) -> Run:
    """SGD at a rate ÷ k takes the same step with a gradient, and a weight decay, × k."""
    steps, curves = dict(accumulated.steps), dict(accumulated.curves)
    for optimizer, own in accumulated.curves.items():
        keys = [key for key in steps if key[1] == optimizer and key in reference.steps]
        if not keys or _SGD not in steps[keys[0]].first.kinds:
            continue
        factors = {key: _factor(reference.steps[key], steps[key]) for key in keys}
        usual = factors[keys[0]]
        if own["momentum"].any():  # it carries a gradient on into steps with other rates
            factors = dict.fromkeys(keys, usual)
        curves[optimizer] = own | {"lr": own["lr"] / usual}
        curves[optimizer]["weight_decay"] = own["weight_decay"] * usual
        for key in (key for key in steps if key[1] == optimizer):
            factor = factors.get(key, usual)
            steps[key] = replace(steps[key], shares=[_scaled(s, factor) for s in steps[key].shares])
            curves[optimizer]["lr"][key[0] - 1] *= usual / factor
            curves[optimizer]["weight_decay"][key[0] - 1] *= factor / usual
    return replace(accumulated, steps=steps, curves=curves)


def _factor(reference: Step, accumulated: Step) -> float:
    """The ratio of the rates, if it makes up for the gradient's. A warm-up may start at 0."""
    theirs, ours = (whole(step.first.unclipped).norm().item() for step in (reference, accumulated))
    ratio = over(accumulated.first.rates[0] or 0, reference.first.rates[0] or 0)
    by_k = reference.split.accum_steps / accumulated.split.accum_steps
    if not (0 < theirs < math.inf and 0 < ours < math.inf) or math.isclose(ratio, 1):
        return 1
    return min((1, ratio or by_k), key=lambda each: abs(math.log(each * ours / theirs)))


def _scaled(share: Share, factor: float) -> Share:
    if factor == 1:
        return share
    own = [each and each / factor for each in share.rates]
    scaled = {"at_step": share.at_step * factor, "norm": share.norm * factor}
    return replace(share, **scaled, rates=own, rate_factor=factor)  # type: ignore[arg-type]


def made_up_by_the_rate(pair: Pair) -> Finding | None:
    """Whether that is right depends on an update rule that the audit does not know."""
    theirs, ours = pair.reference.first, pair.accumulated.first
    ratio, scale = over(ours.rates[0] or 0, theirs.rates[0] or 0), pair.comparison.scale or 0
    is_known = any(each.startswith("torch.optim.") for each in ours.kinds[:-2])
    is_parallel = (pair.comparison.angle or 0) < 0.01
    if is_known or "adam" in ours.kinds[0].lower() or not is_parallel:
        return None
    if not math.isclose(ratio * scale, 1, rel_tol=TOLERANCE):
        return None
    return Finding(
        "poor_baseline",
        f"The gradient is × {scale:.4g} and the learning rate × {ratio:.4g}. That is the same step "
        f"only if the update of {ours.kinds[0]} is proportional to the gradient.",
        fix="Divide the loss, and not the rate. That is right for every optimizer.",
    )


def wrong_limit(pair: Pair) -> Finding | None:
    """Whether or not it has bitten yet."""
    due, got = (step.first.clip_limit for step in pair.steps)
    if not (due and got) or math.isclose(due, got, rel_tol=10 * TOLERANCE):
        return None
    if min(due, got) > _HARMLESS_LIMIT * pair.reference.first.norm:
        return None
    text = f"The gradient is in effect clipped at {got:.4g}, and the reference's at {due:.4g}."
    if pair.reference.first.clips[-1]["limit"] != pair.accumulated.first.clips[-1]["limit"]:
        return Finding("optimizer_settings", text, fix="Clip at one limit for every split.")
    return Finding(
        "wrong_scale",
        f"{text} It is clipped before it has been divided.",
        fix="Divide the gradient first, and not the rate, and clip after that.",
    )


def clipped_inside_the_window(pair: Pair) -> Finding | None:
    """It is wrong from the first step in which the norm passes the limit."""
    for share in pair.accumulated.shares:
        for clip in share.clips:
            is_early = clip["after_passes"] < len(share.passes)
            if is_early and clip["limit"] < _HARMLESS_LIMIT * clip["norm"]:
                return Finding(
                    "clipped_per_micro_batch",
                    f"The running sum is clipped to {clip['limit']:g} inside the window. That "
                    "changed nothing in these steps, and will once its norm passes the limit.",
                )
    return None


def wrong_settings(reference: Run, accumulated: Run, pairs: list[Pair]) -> Finding | None:
    """`pairs` are one optimizer's."""
    optimizer, factor = pairs[0].reference.first.optimizer, pairs[0].accumulated.first.rate_factor
    theirs, ours = (run.curves.get(optimizer, {}) for run in (reference, accumulated))
    for name in sorted(theirs.keys() & ours.keys() - {"lr"}):
        if found := learning_rates.first_difference(theirs[name], ours[name], pairs):
            step, due, got = found
            text = f"At step {step + 1} the optimizer's {name} is {got:.6g}, and the "
            text += f"reference's {due:.6g}."
            if factor != 1 and name == "weight_decay":
                return Finding(
                    "optimizer_settings",
                    f"SGD's rate is × {factor:.4g}, which makes up for the gradient but "
                    f"also scales the weight decay: in effect it is {got:.6g}, and not {due:.6g}.",
                    fix="Divide the loss, and not the rate.",
                )
            return Finding("optimizer_settings", text)
    return None
