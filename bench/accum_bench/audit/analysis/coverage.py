"""What an audit did not exercise, and what the probe turned off, so that no pass is silent."""

from torch import Tensor

from accum_bench.audit.analysis.conclusion import Conclusion
from accum_bench.audit.analysis.term_matches import matches_of

_TURNED_OFF = {
    "off-dropout": "dropout",
    "off-autocast": "autocast",
    "off-16_bits": "16-bit tensors (widened)",
    "off-tf32": "TF32",
    "off-compile": "torch.compile",
    "off-data_parallel": "Trainer's DataParallel (it ran on one GPU)",
    "off-workers": "loader workers",
    "off-uploads": "hub uploads",
    "saw-draws": "the script's own noise (replaced by noise that follows the row)",
}


def turned_off(marks: set[str]) -> list[str]:
    return ["weight updates (replaced by the same nudge in both runs)", *marked_as_off(marks)]


def marked_as_off(marks: set[str]) -> list[str]:
    return [*(text for mark, text in _TURNED_OFF.items() if mark in marks), "experiment trackers"]


def not_exercised(conclusion: Conclusion) -> list[str]:
    pairs, reference, gaps = conclusion.pairs, conclusion.reference, []
    terms = [match.accumulated for pair in pairs for match in matches_of(pair)]
    counts = [{part.counts[0] for part in each.parts if part.counts} for each in terms]
    if not any(counts):
        gaps.append(
            "unequal lengths, perhaps: the loss did not show the micro-batches' counts, and equal "
            "ones hide a mean of means"
        )
    elif all(len(each) <= 1 for each in counts):
        gaps.append(
            "unequal lengths: the micro-batches had equal counts of targets, which hide a mean of "
            "means"
        )
    ranks = [len(step.shares) for step in pairs[0].steps]
    if ranks[1] == 1:
        gaps.append("several ranks: this was one rank (--ranks)")
    elif ranks[0] > 1:
        gaps.append(f"a one-process reference: both runs had {ranks[0]} ranks (--ranks)")
    gaps += _short_window(conclusion)
    rates = reference.curves.get(0, {}).get("lr", ())
    if pairs[-1].number == 1:
        gaps.append("a second step, with other weights, another rate and a gradient to clear")
    elif "left_the_loop" not in reference.marks:
        also = ", such as setting the rate by hand" if len(rates) <= reference.steps_made else ""
        gaps.append(f"what the script first does after step {conclusion.last_step}{also}")
    if "idle_optimizer" in conclusion.marks:
        gaps.append("an optimizer that never stepped")
    if pairs[0].reference.split.accum_steps > 1:
        gaps.append("the full batch: the reference was split too")
    moved: dict[int, Tensor] = {}
    for share in (pair.reference.first for pair in pairs):
        has_gradient = share.at_step.any(dim=1)
        earlier = moved.get(share.optimizer, has_gradient)
        moved[share.optimizer] = (
            has_gradient | earlier if len(earlier) == len(has_gradient) else earlier
        )
    if idle := sum(int((~each).sum()) for each in moved.values()):
        gaps.append(f"{idle} of {sum(map(len, moved.values()))} parameters, which got no gradient")
    gaps.append("a branch of the script that only trained weights would take")
    shared = "a fault in the loss that both runs share"
    gaps.append(f"{shared}, other than its count" if any(counts) else shared)
    return gaps


def _short_window(conclusion: Conclusion) -> list[str]:
    epoch, batch = conclusion.reference.epoch, conclusion.reference.split.batch
    if conclusion.has_last_window:
        if epoch.rows and not epoch.has_a_remainder(batch):
            return [f"a short window: the epoch's {epoch.rows:,} rows divide into whole steps"]
        return []
    if "left_the_loop" in conclusion.reference.marks:
        return ["a short window: the script's training ends without one"]
    if steps := epoch.steps(batch):
        kind = "short" if epoch.has_a_remainder(batch) else "full"
        return [f"the epoch's last window, a {kind} one at step {steps:,}"]
    return [f"an epoch's last window: no step up to {conclusion.last_step} was short"]
