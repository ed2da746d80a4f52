"""A check in two stages: what the user gave, and then other weights, cuts and losses."""

from contextlib import suppress
from dataclasses import replace

import torch

from accum_impls.verify import _altered_losses, _coverage
from accum_impls.verify._errors import NotFiniteError, StrategyRaisedError
from accum_impls.verify._examination import examine
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._model import nudge
from accum_impls.verify._policy import NEGLIGIBLE
from accum_impls.verify._subject import Subject
from accum_impls.verify._verdict import Verdict, verdict_of

# What rounding looks like where the true gradient is zero.
_PATTERNLESS = ("unexplained", "batch_coupled", "poor_baseline", "precision_loss")
_BY_ROWS = (
    "The counts follow the number of rows in each split that was checked, so a weighting by rows "
    "would pass too. On ragged rows it is wrong."
)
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
    if finding := _coverage.nothing_to_check(subject, given):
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
    means = _coverage.means_in(moved, given)
    hidden = _coverage.what_it_hides(moved, given, means)
    obstacle = "the rows could not be cut unevenly without changing the loss"
    if other := _coverage.uneven(moved, layout, given, means):
        try:
            second = examine(moved, [other], with_rounding=False)
        except StrategyRaisedError as error:
            if moved.control.size > 1:  # one rank may have left the others in a collective
                raise
            obstacle = f"on an uneven split {error}"
        else:
            what = "a mean of means" if hidden else "a weighting by rows"
            return _probed(_joined(first, second, _about(other, what)), moved, other, given)
    second = examine(moved, [layout], with_rounding=False)
    verdict = _probed(_joined(first, second), moved, layout, given)
    if not hidden:
        return verdict
    where, term = min(hidden)
    which = f" for {term!r}" if len(moved.counts(given.parts)) > 1 else ""
    explanation = (
        f"All {where} with targets have the same count{which}, which hides a mean of means, and "
        f"{obstacle}."
    )
    return _undecided(verdict, Finding("not_exercised", explanation))


def _probed(verdict: Verdict, moved: Subject, last: Layout, given: Layout) -> Verdict:
    """`last` is the split that was checked at the other weights."""
    if verdict.verdict == "fail":
        return verdict
    idle = _altered_losses.of_idle_terms(moved, last, given)
    if idle is not None and idle.verdict == "fail":
        return idle
    if (clipped := _altered_losses.of_a_larger_loss(moved, last)) is not None:
        return clipped
    if idle is not None:
        verdict = _undecided(verdict, Finding("not_exercised", idle.explanation, fix=idle.fix))
    per_row = _coverage.counts_per_row(moved, Layout(given.parts, last.by_rank))
    is_limited = per_row.keys() == moved.counts(given.parts).keys() and {*per_row.values()} != {1}
    return _noted(verdict, _BY_ROWS) if is_limited else verdict


def _about(other: Layout, what: str) -> str:
    sizes = ", ".join(str(rows_in(piece)) for piece in other.micro_batches[:8])
    sizes += ", …" if len(other.micro_batches) > 8 else ""
    return f"Your split's counts hide {what}, so micro-batches of {sizes} rows were checked too."


def _joined(first: Verdict, second: Verdict, *notes: str) -> Verdict:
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
    return subject.control.agree(torch.nn.utils.get_total_norm(gradient.values()).item())
