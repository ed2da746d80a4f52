"""A check in two stages: what the user gave, and then other weights and an uneven split."""

from contextlib import suppress
from dataclasses import replace

import torch

from accum_impls.verify import coverage, nudge
from accum_impls.verify.errors import NotFiniteError, StrategyRaisedError
from accum_impls.verify.examining import examine
from accum_impls.verify.faults import Finding
from accum_impls.verify.layout import Layout, rows_in
from accum_impls.verify.policy import NEGLIGIBLE
from accum_impls.verify.subject import Subject
from accum_impls.verify.verdict import Verdict, verdict_of

# What rounding looks like where the true gradient is zero.
_PATTERNLESS = ("unexplained", "batch_coupled", "poor_baseline", "precision_loss")
_NUDGED = (
    "The figures are from copies whose weights were moved at random, as training moves them. At "
    "the given weights a part of the loss may have no gradient yet."
)


def complete(subject: Subject, layout: Layout, given: Layout, first: Verdict) -> Verdict:
    """`first` is the verdict at the given weights. `layout` is `given`, as memory allows."""
    if first.cause in _PATTERNLESS and (moved := _if_at_rest(subject, layout)):
        subject = moved
        first = _noted(examine(subject, [layout, layout]), _NUDGED)
    if first.verdict == "fail":
        return first
    if finding := coverage.nothing_to_check(subject, given):
        return _undecided(first, finding)
    for size in nudge.SIZES:
        moved = replace(subject, nudge=size)
        with suppress(NotFiniteError):
            return _elsewhere(moved, layout, given, first)
    explanation = (
        "The gradient is right at the given weights, but the loss is not finite near them, so a "
        "part of it that has no gradient yet could not be checked."
    )
    fix = "Check the model after a few steps of training, or keep the loss finite."
    return _undecided(first, Finding("poor_baseline", explanation, fix=fix))


def _elsewhere(moved: Subject, layout: Layout, given: Layout, first: Verdict) -> Verdict:
    hidden = coverage.what_it_hides(moved, given)
    obstacle = "the rows could not be cut unevenly without changing the loss"
    if hidden and (other := coverage.uneven(moved, layout, given)):
        try:
            return _joined(first, examine(moved, [other], with_rounding=False), other)
        except StrategyRaisedError as error:
            if moved.peers.size > 1:  # one rank may have left the others in a collective
                raise
            obstacle = f"on an uneven split {error}"
    verdict = _joined(first, examine(moved, [layout], with_rounding=False), None)
    if not hidden:
        return verdict
    where, term = min(hidden)
    which = f" for {term!r}" if len(moved.counts(given.parts)) > 1 else ""
    explanation = (
        f"All {where} with targets have the same count{which}, which hides a mean of means, and "
        f"{obstacle}."
    )
    return _undecided(verdict, Finding("not_exercised", explanation))


def _joined(first: Verdict, second: Verdict, other: Layout | None) -> Verdict:
    notes = []
    if other is not None:
        sizes = ", ".join(str(rows_in(piece)) for piece in other.micro_batches[:8])
        sizes += ", …" if len(other.micro_batches) > 8 else ""
        notes.append(
            f"Your split's equal counts hide a mean of means, so micro-batches of {sizes} rows "
            "were checked too."
        )
    if second.verdict == "fail" or (first and not second):
        return _noted(second, *notes, _NUDGED)
    return _noted(first, *second.notes, *notes)


def _undecided(verdict: Verdict, finding: Finding) -> Verdict:
    """Only a pass is withdrawn, and its figures stay."""
    if not verdict:
        return verdict
    answer = verdict_of(finding)
    return replace(
        verdict,
        verdict=answer.verdict,
        cause=answer.cause,
        explanation=answer.explanation,
        fix=answer.fix,
    )


def _noted(verdict: Verdict, *notes: str) -> Verdict:
    return replace(verdict, notes=tuple(dict.fromkeys([*verdict.notes, *notes])))


def _if_at_rest(subject: Subject, layout: Layout) -> Subject | None:
    """The nudged subject, if at the given weights the loss has no gradient but its rounding."""
    for size in nudge.SIZES:
        moved = replace(subject, nudge=size)
        with suppress(NotFiniteError):
            return moved if _norm(subject, layout) < NEGLIGIBLE * _norm(moved, layout) else None
    return None


def _norm(subject: Subject, layout: Layout) -> float:
    gradient = subject.for_logic().full_batch(layout).gradient
    return subject.peers.agree(torch.nn.utils.get_total_norm(gradient.values()).item())
