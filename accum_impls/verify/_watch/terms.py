"""What each term of a window's loss shows: rows that interact, or a weight that is wrong."""

import math
from dataclasses import replace

import torch

from accum_impls.verify._faults import FIXES, Finding
from accum_impls.verify._verdict import Verdict, is_undecided
from accum_impls.verify._watch.case import Case
from accum_impls.verify._watch.rows import doubt_about_rows, judge_rows
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.weights import judge_weights
from accum_impls.verify._watch.window import Window


def judge_terms(
    window: Window, usual_k: int, others: list[Window]
) -> tuple[Finding | None, list[str]]:
    """The worst finding, and notes on the terms that are right."""
    found, notes = [], []
    for series in window.series:
        history = [one for each in others for one in each.series if one.key == series.key]
        ruling = _ruling(Case(series, window, usual_k, history))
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


def _of_its_form(case: Case) -> Finding | None:
    parts = case.series.filled
    if not all(math.isfinite(part.got) for part in parts):
        return Finding("non_finite", "Its weight is not finite.")
    if finding := judge_rows(case):
        return finding
    if any(part.term["form"] in ("unread", "nonlinear") for part in parts):
        kind = case.series.term["kind"]
        return Finding(UNDECIDED, f"It ends in {kind}, which cannot be read as a sum.")
    return None


def _ruling(case: Case) -> Finding | float:
    """A weight that is wrong goes before a doubt about the rows."""
    if finding := _of_its_form(case):
        return finding
    ruling = judge_weights(case)
    is_wrong = isinstance(ruling, Finding) and not is_undecided(ruling)
    return ruling if is_wrong else doubt_about_rows(case) or ruling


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
