"""What a wrong weight means, given the gradient's other factors and the windows around it."""

import math

from accum_impls.verify._faults import Finding
from accum_impls.verify._watch.loop import STEP_ON_IT
from accum_impls.verify._watch.summation import UNDECIDED, is_like_clipping
from accum_impls.verify._watch.terms import judge_terms
from accum_impls.verify._watch.window import Window


def in_context(
    finding: Finding, window: Window, usual_k: int, others: list[Window], earlier: Window | None
) -> Finding | None:
    """`earlier` is the window before, if no other has this one's length."""
    summation, norm, rate = window.summation, window.first["norm"], window.first["sgd_rate"]
    if summation.finding is not None and finding.cause not in ("mean_of_means", "batch_coupled"):
        return None  # the factor on the gradient is unknown
    is_plain = len(window.kept) == len(window.passes) == len(window.micro_batches)
    if is_plain and not summation.is_uniform and is_like_clipping(summation):
        text = "The script's own code scales the running sum down inside the window."
        return Finding("clipped_per_micro_batch", text)
    if norm and math.isclose(norm, float(f"{norm:.2g}"), rel_tol=1e-4, abs_tol=2e-6):
        plain = [each.without_late_factors() for each in (window, *others)]
        return judge_terms(plain[0], usual_k, plain[1:])[0]  # the script clips by itself
    if earlier is not None and earlier.k < window.k < 2 * earlier.k:
        text = f"This step has {window.k} micro-batches and the one before {earlier.k}, as when an "
        text += "epoch's last ones get no step of their own."
        return Finding("short_window", text, finding.weights, fix=STEP_ON_IT)
    if finding.cause in ("miscounted_denominator", UNDECIDED) and _is_only_short(
        window, usual_k, others
    ):
        text = f"This step has {window.k} micro-batch{'es' * (window.k > 1)}, and is not divided "
        text += f"by its own count, as those with {usual_k} are."
        return Finding("short_window", text, finding.weights)
    if finding.cause == "not_divided" and _is_divided(rate, window.k):
        text = f"{finding.explanation} SGD's rate of {rate:g} may have been divided by k in its "
        return Finding(UNDECIDED, text + "place, which gives the same step.")
    return finding


def _is_only_short(window: Window, usual_k: int, others: list[Window]) -> bool:
    """Whether it has one factor too many, which a full window has not."""
    full = [each for each in others if each.k == usual_k > window.k]
    is_one_sum = [(each.term["form"], each.is_even) for each in window.series] == [("sum", True)]
    return bool(full) and is_one_sum and judge_terms(full[0], usual_k, [])[0] is None


def _is_divided(rate: float | None, k: int) -> bool:
    """Whether k times the rate is the rounder number."""
    if not rate:
        return False
    digits = [len(f"{each:.9e}".partition("e")[0].rstrip("0")) for each in (rate, rate * k)]
    return digits[1] < digits[0]
