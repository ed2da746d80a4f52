"""Names the term whose micro-batches do not add up, although their weights are right."""

from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.term_matches import Match, matches_of, titles_of
from accum_bench.audit.analysis.term_weights import OWN_COUNT
from accum_impls.bench_api import Finding, over


def coupled_term(pair: Pair) -> Finding | None:
    """For a gradient that differs although no weight does."""
    matches = matches_of(pair)
    unread = [
        each for each in matches if not (each.is_additive or each.is_penalty or each.is_silent)
    ]
    if not unread:
        return None
    for match in unread:
        if finding := _trains_on_padding(match, pair) or _undivided_too(match):
            return finding
    if len(unread) == len(matches):
        return None
    rest = "The other terms add up and have the right weights"
    if any(each.accumulated.total is None for each in unread):
        return Finding(
            "unexplained",
            f"{rest}, so the difference is in {titles_of(unread)}, which cannot be read as a sum.",
            fix="Write it as a sum or a mean over the rows, or compute it on the whole batch.",
        )
    return Finding(
        "batch_coupled",
        f"Rows interact in {titles_of(unread)}: its micro-batches do not add up to the batch. "
        f"{rest}.",
        fix="No weighting can mend that term. Compute it on the whole batch, or from statistics "
        "that stay the same for the whole window.",
    )


def nonlinear_term(pair: Pair, *, is_unseen: bool = False) -> Finding | None:
    """A function of each micro-batch's mean. `is_unseen` if the gradient does not show it yet."""
    for match in matches_of(pair):
        term, theirs, ours = match.accumulated.term, match.reference.parts, match.accumulated.parts
        if len(ours) <= len(theirs) or not (
            term.has_a_threshold if is_unseen else term.is_nonlinear
        ):
            continue
        text = f"The term {match.accumulated.title} is no sum over rows: it takes a nonlinear "
        text += "function of each micro-batch's own figure."
        if is_unseen:
            text += " That changed nothing in these steps, and will near its threshold."
        fix = "Apply that function to each row and average those, or compute the term on the "
        fix += "whole batch."
        times = over(sum(part.got for part in ours), sum(part.got for part in theirs))
        if times > 1.5:
            text += f" It is also added in full each time, so it counts {times:.4g} times."
            return Finding("not_divided", text, fix=f"Divide it by k. To be exact: {fix}")
        return Finding("batch_coupled", text, fix=fix)
    return None


def _trains_on_padding(match: Match, pair: Pair) -> Finding | None:
    widths = [[each["width"] * (each["rows"] or 0) for each in s.forwards] for s in pair.steps]
    theirs, ours = match.reference.counts[:1], match.accumulated.counts[:1]
    if not (theirs and ours and sum(widths[0]) > sum(widths[1]) > 0):
        return None
    if (theirs[0] - ours[0]) % (sum(widths[0]) - sum(widths[1])) or theirs <= ours:
        return None
    where = "The loss" if match.is_alone else f"The term {match.accumulated.title}"
    return Finding(
        "miscounted_denominator",
        f"{where} takes in the padding: it has {theirs[0]:.6g} items in the reference, and "
        f"{ours[0]:.6g} in the micro-batches, which are padded less.",
        fix=f"Mask the padding in the loss. {OWN_COUNT}.",
    )


def _undivided_too(match: Match) -> Finding | None:
    """A statistic of the batch, such as a balance loss, that each micro-batch adds in full."""
    theirs, ours = match.reference.parts, match.accumulated.parts
    if match.is_alone or match.counts_that_add_up() or match.reference.total is None:
        return None
    due, got = (sum(part.got * (part.total or 0) for part in each) for each in (theirs, ours))
    times = over(sum(part.got for part in ours), sum(part.got for part in theirs))
    if not (times > 1.5 and 0.7 < over(got, due * times) < 1.4):
        return None
    return Finding(
        "not_divided",
        f"The term {match.accumulated.title} is added in full for each micro-batch, so it counts "
        f"{times:.4g} times. Rows also interact in it.",
        fix="Divide that term by the number of micro-batches. A smaller difference then stays, "
        "unless its statistics come from the whole batch.",
    )
