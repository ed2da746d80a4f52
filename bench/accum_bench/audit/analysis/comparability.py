"""Whether a step of two runs can be compared at all."""

from accum_bench.audit.analysis import mismatch, moving_state
from accum_bench.audit.analysis.pieces import SUMS_AGREE
from accum_bench.audit.analysis.records import Step, whole
from accum_bench.audit.analysis.step_pairs import Pair
from accum_impls.bench_api import Finding, percent, same

_SAME_WEIGHTS = 1e-5


def broken(pair: Pair) -> Finding | None:
    """What has to be settled before two gradients are compared."""
    for check in (_incomparable, _stale, _not_finite, _not_synced):
        if finding := check(pair):
            return finding
    return None


def _incomparable(pair: Pair) -> Finding | None:
    reference, accumulated = pair.reference.first, pair.accumulated.first
    if not pair.has_same_parameters and pair.number > 1:
        text = "The runs train other parameters, so what unfreezes them follows the split."
        return Finding("moving_state", text, fix=moving_state.COUNT_STEPS)
    if not pair.has_same_parameters:
        return Finding(
            "poor_baseline",
            "The two runs' optimizers hold parameters of other sizes.",
            fix="Let the placeholders change only how the batch is split.",
        )
    if not reference.unclipped.isfinite().all():
        return Finding(
            "poor_baseline",
            "The reference's own gradient is not finite.",
            fix="Mend the script at the full batch first."
            if pair.number == 1
            else "If the script cannot bear the audit's nudged weights, give --steps 1.",
        )
    if finding := moving_state.in_the_weights(pair):
        return finding
    if same(accumulated.weights, reference.weights, _SAME_WEIGHTS):
        return None
    if pair.number == 1:
        return Finding(
            "randomness",
            "The two runs start from different weights.",
            fix="Give the script a fixed seed that does not depend on the placeholders.",
        )
    return Finding(
        "poor_baseline",
        "The runs' weights have moved apart, though their updates were the same.",
        fix=f"Give --steps {pair.number - 1}, which ends before that.",
    )


def _stale(pair: Pair) -> Finding | None:
    """Both runs may do it, and then they agree."""
    stale = [step for step in pair.steps if _never_cleared(step)]
    if pair.number == 1 or not stale:
        return None
    where = "in both runs" if len(stale) == 2 else f"in the {stale[0].split.title} run"
    return Finding(
        "stale_gradients",
        f"The previous step's gradient was never cleared {where}, so this one is added to it.",
        fix="Call zero_grad() on every optimizer after its step.",
    )


def _never_cleared(step: Step) -> bool:
    return bool(step.first.passes) and all(each.found_a_gradient for each in step.first.passes)


def _not_finite(pair: Pair) -> Finding | None:
    if all(share.at_step.isfinite().all() for share in pair.accumulated.shares):
        return None
    if pair.same_samples is False:
        return mismatch.different_samples(pair)
    which = ""
    for share in pair.accumulated.shares:
        for position, each in enumerate(share.passes):
            if not which and each.sketch is not None and not each.sketch.isfinite().all():
                on_rank = f" of rank {share.rank}" if share.ranks > 1 else ""
                is_empty = any(term.counts[:1] == [0] for term in each.terms)
                which = f" It starts with micro-batch {position + 1}{on_rank}"
                which += ", which has no targets." if is_empty else "."
    return Finding("non_finite", f"The gradient is not finite, where the reference's is.{which}")


def _not_synced(pair: Pair) -> Finding | None:
    first, *others = pair.accumulated.shares
    if not all(
        each.sizes == first.sizes and same(each.weights, first.weights, _SAME_WEIGHTS)
        for each in others
    ):
        return Finding(
            "poor_baseline",
            "The ranks hold different weights, so they are not copies of one model.",
            fix="Wrap the model in DDP, or apply fully_shard to one that every rank built alike.",
        )
    own = whole(first.at_step)
    if all(same(whole(each.at_step), own, SUMS_AGREE) for each in others):
        return None
    apart = max(((whole(each.at_step) - own).norm() / own.norm()).item() for each in others)
    return Finding("not_synced", f"The ranks end with different gradients, {percent(apart)} apart.")
