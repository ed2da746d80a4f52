"""Weighs each term of the loss on its own against the reference's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from accum_bench.audit.analysis.denominators import denominator_of, is_counted, is_whole
from accum_bench.audit.analysis.pieces import Piece
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.term_matches import Match, matches_of, titles_of
from accum_bench.audit.analysis.terms import is_near
from accum_bench.audit.analysis.weight_fit import name_weights
from accum_impls.bench_api import FIXES, Finding, Weight, over

_WEIGHTS_AGREE = 2e-5
_VAGUE = ("unexplained", "wrong_scale", "miscounted_denominator", "gradients_lost")
OWN_COUNT = "Divide each micro-batch's sum by the whole window's count of the items in that sum"


def wrong_weights(
    pair: Pair, is_right_on_one_rank: Callable[[], bool], *, only_certain: bool = False
) -> Finding | None:
    """A weight is certainly wrong in a term that adds up, however little the gradient shows it."""
    matches, found = matches_of(pair), []
    for match in matches:
        finding = None
        if match.is_penalty:
            finding = _repeated_penalty(match)
        elif match.is_additive or (match.counts_that_add_up() and not only_certain):
            finding = _named(match, pair, is_right_on_one_rank)
        if finding:
            weights = tuple(replace(w, term=match.accumulated.short_title) for w in finding.weights)
            found.append((match, replace(finding, weights=weights)))
    if not found:
        return None
    first, weights = found[0][1], tuple(w for _, each in found for w in each.weights)
    if len(found) == len(matches) and len({each.cause for _, each in found}) == 1:
        if len(found) == 1:
            return replace(first, weights=tuple(replace(w, term="loss") for w in weights))
        explanation = f"In each of the loss's {len(found)} terms: {first.explanation}"
        fix = f"{first.fix or FIXES[first.cause]} Each term has a count of its own."
        return replace(first, explanation=explanation, weights=weights, fix=fix)
    by_text: dict[str, list[Match]] = {}
    for match, each in found:
        by_text.setdefault(each.explanation, []).append(match)
    texts = [f"In {titles_of(group)}: {text}" for text, group in by_text.items()]
    fixes = dict.fromkeys(each.fix or FIXES[each.cause] for _, each in found)
    others = " The other terms' weights are right." if len(found) < len(matches) else ""
    fix = f"In {'that term' if len(found) == 1 else 'those terms'} alone: {' '.join(fixes)}"
    return Finding(first.cause, " ".join(texts) + others, weights, fix=fix)


def _repeated_penalty(match: Match) -> Finding | None:
    due, got = (sum(p.got for p in each.parts) for each in (match.reference, match.accumulated))
    if is_near(got, due, _WEIGHTS_AGREE) or not due or match.is_silent:
        return None
    return Finding(
        "not_divided" if got / due > 1 else "divided_twice",
        f"It does not depend on the rows, and counts {got / due:.4g} times in a step.",
        fix="Add it once for each window, or add it to each micro-batch divided by their number.",
    )


def _named(match: Match, pair: Pair, is_right_on_one_rank: Callable[[], bool]) -> Finding | None:
    parts, reference = match.accumulated.parts, match.reference
    indices = match.counts_that_add_up()
    index = indices[0] if indices else 0
    # A reference that is split may have the fault too, and its mean weight is still the due one.
    due = reference.even_weight or over(
        sum(part.got * part.counts[index] for part in reference.parts), reference.counts[index]
    )
    if not due or all(is_near(part.got, due, _WEIGHTS_AGREE) for part in match.accumulated.filled):
        return None
    findings = []
    for counts in _candidate_counts(match, indices):
        pieces = [
            Piece(part.rank, part.position, part.rows, count, None, part.got, due)
            for part, count in zip(parts, counts, strict=True)
        ]
        findings.append(name_weights(pieces, pair.steps, _WEIGHTS_AGREE, is_right_on_one_rank))
    named = [each for each in findings if each and each.cause != "unexplained"]
    if named:
        best = min(named, key=lambda each: each.cause in _VAGUE)
        return _on_the_reference(match, _miscounted(match, best) or best)
    return _without_a_formula(match, due, index) if any(findings) else None


def _candidate_counts(match: Match, indices: list[int]) -> Iterator[Sequence[float]]:
    parts = match.accumulated.parts
    yield from dict.fromkeys(tuple(part.counts[index] for part in parts) for index in indices)
    # A mask that cannot be read still shows in what each micro-batch was divided by.
    is_dense = all(part.counts[0] == math.prod(part.term.shape) for part in parts)
    if is_dense and match.reference.term.kind == "sum" and len(match.reference.parts) == 1:
        whole = match.reference.term.constants
        for place, constant in enumerate(whole):
            for offset in (0, len(parts[0].term.constants) - len(whole)):
                if all(0 <= place + offset < len(part.term.constants) for part in parts):
                    counts = [1 / part.term.constants[place + offset] for part in parts]
                    if is_near(sum(counts), 1 / constant) and constant < 1:
                        yield counts


def _miscounted(match: Match, finding: Finding) -> Finding | None:
    """One factor on all items is no constant if it comes from a whole number near their count."""
    ours, part = match.accumulated, match.accumulated.filled[0]
    if finding.cause != "wrong_scale" or not ours.even_weight or is_counted(part, ours):
        return None
    count, value = ours.counts[0], denominator_of(ours)
    if not is_whole(value) or is_whole(max(value / count, count / value)):
        return None
    text = f"The sum over {count:.6g} items is divided by {value:.6g}."
    return Finding("miscounted_denominator", text, finding.weights, fix=f"{OWN_COUNT}.")


def _on_the_reference(match: Match, finding: Finding) -> Finding:
    """The due weights come from the reference, which may be the one to mend."""
    theirs, ours = match.reference.even_weight, match.accumulated.even_weight
    count, is_entropy = match.reference.counts[0], match.reference.term.classes
    is_uncounted = not is_counted(match.reference.parts[0], match.reference)
    if finding.cause == "divided_twice" and is_uncounted and not (match.is_alone and is_entropy):
        text = "It is a sum over the rows, and was divided by k as if it were a mean."
        return replace(finding, explanation=text, fix="Do not divide that sum by k.")
    if not (match.is_alone and theirs) or is_near(theirs * count, 1):
        return finding
    if not ours and is_entropy and is_uncounted:
        text = f" The reference is wrong too: it divides {count:.6g} targets by {1 / theirs:.6g}."
        fix = f"{OWN_COUNT}: the labels after the shift and the mask, on all ranks."
        return replace(finding, explanation=finding.explanation + text, fix=fix)
    if not ours or not (is_entropy or is_near(ours * count, 1)):  # it may have a coefficient
        return finding
    weights = tuple(replace(each, due=each.count / count) for each in finding.weights)
    weights = tuple(replace(each, got=each.count * ours) for each in weights)
    if is_near(ours * count, 1):
        return Finding(
            "wrong_scale",
            f"The reference is the one that is wrong. It divides the sum over {count:.6g} items "
            f"by {1 / theirs:.6g}, and the accumulated run rightly by {count:.6g}.",
            weights,
            fix=f"{OWN_COUNT}, and by no number that is right for only one split.",
        )
    text = f"The sum over {count:.6g} targets is divided by {1 / ours:.6g} in the accumulated run "
    text += f"and by {1 / theirs:.6g} in the reference, so neither is its mean."
    cause = "miscounted_denominator" if finding.cause in _VAGUE and is_whole(1 / theirs) else None
    return Finding(cause or finding.cause, text, weights, fix=f"{OWN_COUNT}, and by nothing else.")


def _without_a_formula(match: Match, due: float, index: int) -> Finding:
    parts, total = match.accumulated.parts, match.accumulated.counts[index] or 1
    weights = tuple(
        Weight(p.rank, p.position + 1, "loss", n, p.got / due * n / total, n / total)
        for p in parts
        for n in [p.counts[index]]
    )
    if not all(is_counted(part, match.accumulated) for part in match.accumulated.filled):
        return Finding(
            "miscounted_denominator",
            "Each micro-batch was divided by a number of its own that is not its count, such as "
            "one that includes the padding.",
            weights,
            fix=f"{OWN_COUNT}, without those that are masked.",
        )
    # The first micro-batch finds what the reference finds.
    theirs, ours = match.reference.term.constants, parts[0].term.constants
    others = {each for part in parts[1:] for each in part.term.constants}
    if any(each not in others and any(is_near(each, x, 1e-6) for x in theirs) for each in ours):
        return Finding(
            "moving_state",
            "Its coefficient changes from one micro-batch to the next.",
            weights,
            fix="Move that coefficient once for each optimizer step.",
        )
    return Finding(
        "batch_coupled",
        "Its coefficient is computed from each micro-batch.",
        weights,
        fix="Compute that coefficient once for the whole window.",
    )
