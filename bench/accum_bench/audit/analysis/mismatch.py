"""Why two gradients differ. The loop is blamed only where the samples are shown to be the same."""

import math
import os
from collections.abc import Callable
from dataclasses import replace

import torch

from accum_bench.audit.analysis import moving_state, term_weights, updates
from accum_bench.audit.analysis import pieces as evidence
from accum_bench.audit.analysis.coupled_terms import coupled_term, nonlinear_term
from accum_bench.audit.analysis.records import Step, whole
from accum_bench.audit.analysis.step_pairs import TOLERANCE, Pair
from accum_bench.audit.analysis.term_matches import matches_of
from accum_bench.audit.analysis.weight_fit import name_weights
from accum_impls.bench_api import FIXES, Finding, multiple

NO_WEIGHTING = "No weighting of the micro-batches gives the reference's gradient"
_BATCH_NORM = "BatchNorm normalises each micro-batch with its own statistics."
_KEEP_IT_OUT = "Turn requires_grad off for these weights while the other loss runs."
# What a fit may leave over where the fingerprints vouch for the samples: ReLUs on their kinks.
_LOOSEST_FIT = 0.01


def explain(
    pair: Pair, following: Pair | None, marks: set[str], is_right_on_one_rank: Callable[[], bool]
) -> Finding:
    if pair.same_samples is not False and (finding := _clipped_early(pair)):
        return finding
    if pair.agrees_before_clipping and (finding := updates.wrong_limit(pair)):
        return finding
    if finding := updates.made_up_by_the_rate(pair):
        return finding
    by_terms = pair.same_samples and term_weights.wrong_weights(pair, is_right_on_one_rank)
    if pair.same_samples and not by_terms:
        finding = moving_state.in_the_terms(pair) or nonlinear_term(pair)
        if finding and not (finding.cause == "batch_coupled" and "saw-batch_norm" in marks):
            return finding
    by_rows = bool(pair.same_samples) and not _is_unsure_of_draws(pair, marks)
    # A loose fit would take a coefficient that drifts inside the loss for a weighting.
    if not by_terms and by_rows and moving_state.changes_later_rows(pair):
        return moving_state.in_the_gradient(pair, following) or moving_state.unnamed(pair)
    if finding := by_terms or _by_weights(pair, marks, is_right_on_one_rank):
        if finding.cause == "gradients_lost" and pair.accumulated.first.cleared:
            finding = replace(finding, fix=f"{FIXES[finding.cause]} {_KEEP_IT_OUT}")
        also = f" Also, {_BATCH_NORM}" if "saw-batch_norm" in marks else ""
        return _clipped_early(pair) or replace(finding, explanation=finding.explanation + also)
    if pair.same_samples and "saw-batch_norm" in marks:
        return Finding(
            "batch_coupled",
            _BATCH_NORM,
            fix="Use GroupNorm or LayerNorm, or put the BatchNorm layers in eval mode.",
        )
    is_comparable = pair.reference.rows == pair.accumulated.rows and "saw-batch_norm" not in marks
    if is_comparable and (finding := moving_state.in_the_gradient(pair, following)):
        return finding
    if by_rows and moving_state.changes_later_rows(pair, evenly=True):
        return moving_state.unnamed(pair)
    if not pair.same_samples:
        return different_samples(pair)
    if _is_unsure_of_draws(pair, marks):
        return Finding(
            "randomness",
            "The gradients differ, and the script draws random numbers that the probe may not have "
            "given to the same rows in both runs.",
            fix="Turn that noise or augmentation off for the audit.",
        )
    return _without_weights(pair, marks)


def left_by_another_loss(pair: Pair) -> Finding | None:
    foreign = {each.sources for each in pair.reference.first.cleared}
    left = [each for each in pair.accumulated.first.surviving if each.sources in foreign]
    if not left or not left[0].terms:
        return None
    return Finding(
        "stale_gradients",
        f"The loss at {os.path.basename(left[0].sources[0])} also reaches these weights. "
        "The reference clears that gradient, and in a window it stays.",
        fix=_KEEP_IT_OUT,
    )


def different_samples(pair: Pair) -> Finding:
    reference, accumulated = (step.rows for step in pair.steps)
    if pair.same_samples is None:
        text = "The gradients differ, and the probe saw no inputs to tell whether the rows do."
        return Finding("different_samples", text, fix="Call the model as a torch.nn.Module.")
    earlier = (
        f" Or give --steps {pair.number - 1}, which ends before that." if pair.number > 1 else ""
    )
    if reference == accumulated:
        return Finding(
            "different_samples",
            f"Both runs used {reference} rows, but not the same ones.",
            fix="Draw the rows in an order that does not depend on the split, and turn off what "
            f"mixes them, such as mixup.{earlier}",
        )
    fix = "{micro_batch} has to set the rows of one forward pass on one rank, and {accum_steps} "
    fix += "the passes in a step."
    if pair.number > 1:
        fix = "If an epoch ends here, see what drop_last and the sampler's padding do to its rows."
    text = f"The reference used {reference} rows, and the accumulated run {accumulated}."
    return Finding("different_samples", text, fix=fix + earlier)


def _clipped_early(pair: Pair) -> Finding | None:
    for share in pair.accumulated.shares:
        early = [c for c in share.clips if c["bites"] and c["after_passes"] < len(share.passes)]
        if early and not early[0]["after_passes"]:
            return Finding(
                "clipped_per_micro_batch",
                "Each rank clipped its own gradient before the ranks' were averaged.",
                fix="Clip after the all-reduce.",
            )
        if early:
            return Finding(
                "clipped_per_micro_batch",
                f"The running sum was clipped to {early[0]['limit']:g} inside the window, after "
                f"{len(early)} of its first {len(share.passes) - 1} backward passes.",
            )
    if norm := evidence.clipped_by_hand(pair.accumulated, pair.reference):
        text = f"The script's own code clipped the gradient to about {norm:.2g} inside the window."
        return Finding("clipped_per_micro_batch", text)
    return None


def _is_unsure_of_draws(pair: Pair, marks: set[str]) -> bool:
    if marks & {"saw-late_draws", "saw-draws_on_ranks"}:
        return True
    noise = {step.first.late_noise for step in pair.steps}
    first, second = (step.row_starts for step in pair.steps)
    is_in_order = len(first) == len(second) > 0 and all(
        math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-5) for a, b in zip(first, second, strict=True)
    )
    return noise != {0} and not (len(noise) == 1 and is_in_order)


def _by_weights(
    pair: Pair, marks: set[str], is_right_on_one_rank: Callable[[], bool]
) -> Finding | None:
    """An exact fit is its own proof that the rows are the same."""
    right, observed = map(whole, pair.gradients)
    pieces = evidence.pieces_of(pair.accumulated, pair.reference)
    if not pieces or (pair.same_samples is False and pair.reference.rows != pair.accumulated.rows):
        return None
    is_vouched_for = pair.same_samples and not _is_unsure_of_draws(pair, marks)
    loosest = max(_LOOSEST_FIT, pair.tolerance) if is_vouched_for else TOLERANCE / 5
    fit = max(min(pair.error / 20, loosest), TOLERANCE / 20)
    routes = (
        evidence.by_fit(pieces, right, observed, fit),
        evidence.by_factor(pieces, right, observed, fit),
    )
    for tolerance in (TOLERANCE / 5, fit):
        findings = [
            name_weights(weighed, pair.steps, tolerance, is_right_on_one_rank)
            for weighed in filter(None, routes)
        ]
        if named := [each for each in findings if each and each.cause != "unexplained"]:
            return named[0]
    return next(filter(None, findings), None)


def _without_weights(pair: Pair, marks: set[str]) -> Finding:
    if not evidence.is_a_plain_sum(pair.accumulated):
        return _changed_on_the_way(pair)
    if finding := coupled_term(pair):
        return finding
    matches = matches_of(pair)
    terms = len(pair.reference.passes[0].terms)
    if _has_a_class_for_each_row(pair):
        why = "each row's negatives are the other rows of its micro-batch"
    elif pair.same_targets is False:
        why = "the loss's targets are computed from the whole micro-batch"
    elif terms <= 1 or (matches and all(each.reference.total is not None for each in matches)):
        why = "the rows of a micro-batch interact, in the model or in the loss"
    elif "saw-routing" in marks:
        why = "the loss has a further term and the model a router, as with a balance loss"
    else:
        return Finding(
            "unexplained",
            f"{NO_WEIGHTING}. The loss has {terms} terms, which cannot be weighed one by one.",
            fix="Give each term its own count for the whole window, and look for one in which "
            "rows interact.",
        )
    return Finding("batch_coupled", f"{NO_WEIGHTING}: {why}.")


def _changed_on_the_way(pair: Pair) -> Finding:
    """For micro-batches that are too many or too alike for a fit."""
    later = pair.accumulated.first.passes[1:]
    observed = whole(pair.accumulated.first.unclipped)
    last = later[-1].sketch if later else None
    if last is not None and multiple(observed, last.double(), evidence.SUMS_AGREE):
        return Finding("gradients_lost", "Only the last micro-batch left its gradient.")
    extra = observed - whole(pair.reference.first.unclipped)
    if torch.cosine_similarity(extra, pair.reference.first.weights.double(), dim=0) > 0.5:
        return Finding(
            "not_divided",
            "A weight decay is added to the gradient more than once in a step.",
            fix="Add it once for each window, before the step.",
        )
    return Finding(
        "unexplained",
        "The rows are the same, but the gradient is neither the reference's nor a sum of what the "
        "backward passes added.",
        fix="Look at what changes .grad between backward and the step.",
    )


def _has_a_class_for_each_row(pair: Pair) -> bool:
    def classes(step: Step) -> set[int]:
        return {term.classes for each in step.passes for term in each.terms} - {0}

    return classes(pair.reference) != classes(pair.accumulated)
