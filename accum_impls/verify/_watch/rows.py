"""Whether a term lets the rows of a micro-batch interact."""

import math
from collections.abc import Iterator

from accum_impls.verify._faults import Finding
from accum_impls.verify._watch.case import Case
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.window import Part, Series

_COUPLED = (
    "No weighting can mend that term. Compute it on the whole batch, or from statistics that stay "
    "the same for the whole window."
)
_MOST = 0.7  # of the micro-batches, since one whose classes are equally large shows nothing
_IN_GROUPS = "That is right only if a micro-batch holds whole groups that belong together."
_DOUBTS = {
    "relative": f"Its weights are relative to the others of their micro-batch. {_IN_GROUPS}",
    "centred": f"The model's inputs are centred within each micro-batch. {_IN_GROUPS}",
    "broadcast": "Each row's value is broadcast against as many others as there are rows. That is "
    "right only if those are not the targets of the other rows.",
    "partners": "Each row is scored against vectors that change with the micro-batch. That is "
    "right only if those do not come from its other rows.",
    "choice": "Each micro-batch keeps the same number of its items, from any of its rows. That is "
    "right only if they are not picked by their rank, as the hardest ones are.",
}


def judge_rows(case: Case) -> Finding | None:
    series, window = case.series, case.window
    if window.k > 1 and _changes(series.filled, "counts"):
        text = "Each column's sum was divided by its own count in each micro-batch."
        fix = "Divide each column's sum by its count in the whole window."
        return Finding("mean_of_means", text, fix=fix)
    if (reason := next(_couplings(series), None)) is not None:
        if window.k > 1:
            return Finding("batch_coupled", reason, fix=_COUPLED if window.series[1:] else None)
        if window.ranks > 1:
            return Finding(UNDECIDED, f"{reason} That is right only if they come from all ranks.")
    if len(series.filled) > 1 and _all_have(series.filled, "normalized"):
        text = f"Its targets or weights are normalized within each micro-batch. {_IN_GROUPS}"
        return Finding(UNDECIDED, text)
    return None


def doubt_about_rows(case: Case) -> Finding | None:
    """From a sign that a few micro-batches may show by chance, so other steps have to agree."""
    parts = [part for each in (case.series, *case.history) for part in each.filled]
    relative = [each for each in parts if "relative" in each.term["signs"]]
    is_shown = {
        "relative": len(relative) >= _MOST * len(parts) and _changes(relative, "relative"),
        "partners": _changes(case.series.filled, "partners"),
        "choice": _changes(parts, "choice") and len({part.count for part in parts}) == 1,
    }
    for sign, text in _DOUBTS.items() if len(case.series.filled) > 1 else ():
        if is_shown.get(sign, _all_have(parts, sign)):
            return Finding(UNDECIDED, text)
    return None


def _all_have(parts: list[Part], sign: str) -> bool:
    return all(sign in part.term["signs"] for part in parts)


def _changes(parts: list[Part], sign: str) -> bool:
    return _all_have(parts, sign) and len({f"{e.term['signs'][sign]:.5g}" for e in parts}) > 1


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
