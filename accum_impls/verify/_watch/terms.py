"""What each term of a window's loss shows: rows that interact, or a weight that is wrong."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from accum_impls.verify._faults import FIXES, Finding
from accum_impls.verify._verdict import Verdict, is_undecided
from accum_impls.verify._watch.case import Case
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.weights import judge_weights
from accum_impls.verify._watch.window import Series, Window

_COUPLED = (
    "No weighting can mend that term. Compute it on the whole batch, or from statistics that stay "
    "the same for the whole window."
)


def judge_terms(
    window: Window, usual_k: int, others: list[Window]
) -> tuple[Finding | None, list[str]]:
    """The worst finding, and notes on the terms that are right."""
    found, notes = [], []
    for series in window.series:
        history = [one for each in others for one in each.series if one.key == series.key]
        ruling = _of_its_form(series, window) or judge_weights(
            Case(series, window, usual_k, history)
        )
        if isinstance(ruling, Finding):
            found.append((series, ruling))
        elif not series.is_near(ruling, 1):
            notes.append(
                f"The term `{series.title}` has a coefficient, which is taken to be meant."
            )
    found = [each for each in found if not is_undecided(each[1])] or found
    if not found:
        return None, notes
    first = found[0][1]
    if len(window.series) == 1:
        return first, notes
    by_text: dict[str, list[str]] = {}
    for series, finding in found:
        by_text.setdefault(finding.explanation, []).append(f"`{series.title}`")
    texts = [f"In the term{'s' * (len(n) > 1)} {', '.join(n)}: {t}" for t, n in by_text.items()]
    weights = tuple(replace(w, term=s.title) for s, each in found for w in each.weights)
    fixes = dict.fromkeys(each.fix or FIXES[each.cause] for _, each in found)
    return Finding(first.cause, " ".join(texts), weights, fix=" ".join(fixes)), notes


def _of_its_form(series: Series, window: Window) -> Finding | None:
    term, parts = series.term, series.filled
    if not all(math.isfinite(part.got) for part in parts):
        return Finding("non_finite", "Its weight is not finite.")
    if (reason := next(_couplings(series), None)) is not None:
        if window.k > 1:
            return Finding("batch_coupled", reason, fix=_COUPLED if window.series[1:] else None)
        if window.ranks > 1:
            return Finding(UNDECIDED, f"{reason} That is right only if they come from all ranks.")
    if any(part.term["form"] in ("unread", "nonlinear") for part in parts):
        return Finding(UNDECIDED, f"It ends in {term['kind']}, which cannot be read as a sum.")
    if len(parts) > 1 and all(part.term["is_normalized"] for part in parts):
        text = "Its targets or weights are normalized within each micro-batch. That is right only "
        return Finding(
            UNDECIDED, text + "if a micro-batch holds whole groups that belong together."
        )
    return None


def _couplings(series: Series) -> Iterator[str]:
    terms = [part.term for part in series.filled]
    for term in terms:
        if term["coupling"] and term["form"] == "nonlinear":
            yield "It is no sum over rows, but a nonlinear function of a micro-batch's figure."
        elif term["coupling"]:
            yield f"Rows interact in {term['coupling']}: one row's loss depends on the others."
    figures = [[each for each in term["statistics"] if each == each] for term in terms]
    if len(terms) > 1 and all(any(map(math.isnan, term["statistics"])) for term in terms):
        yield "Rows interact: each is scored against the others of its micro-batch."
    elif len({tuple(float(f"{each:.5g}") for each in own) for own in figures}) > 1:
        yield "Rows interact: it is weighted by a statistic of each micro-batch."


def with_estimate(verdict: Verdict, window: Window) -> Verdict:
    """How far off the gradient is, from its samples. With several terms those do not tell."""
    if len(window.series) != 1 or len(verdict.weights) != len(window.series[0].parts):
        return verdict
    summation = window.summation
    got, due = torch.zeros_like(summation.gradient), torch.zeros_like(summation.gradient)
    for part, weight in zip(window.series[0].parts, verdict.weights, strict=True):
        arrived = summation.arrived[part.place] * summation.factors[part.place]
        got, due = got + arrived, due + (arrived * weight.due / weight.got if weight.got else 0)
    if not due.any():
        return verdict
    scale = float(got @ due / (due @ due))
    angle = math.degrees(math.atan2((got - scale * due).norm(), scale * due.norm()))
    return replace(verdict, error=float((got - due).norm() / due.norm()), scale=scale, angle=angle)
