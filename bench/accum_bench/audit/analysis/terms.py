"""The terms of a step's loss, each with what it weighed in every micro-batch."""

import linecache
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from accum_bench.audit.analysis.pieces import SUMS_AGREE
from accum_bench.audit.analysis.records import Step, Term, whole
from accum_impls.bench_api import multiple, over

_LONGEST_LINE = 70


@dataclass(frozen=True)
class Part:
    """One micro-batch's part of a term. `got` is what the sum of its items was multiplied by."""

    rank: int
    position: int
    rows: int
    term: Term
    total: float | None  # that sum
    counts: list[float]
    got: float
    late_factor: float  # on the gradient, between backward and the step


@dataclass(frozen=True)
class Series:
    """One term over a window, on all ranks."""

    parts: list[Part]

    @property
    def term(self) -> Term:
        return max(self.parts, key=lambda part: bool(part.term.name)).term

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def total(self) -> float | None:
        totals = [part.total for part in self.parts if part.total is not None]
        return sum(totals) if len(totals) == len(self.parts) else None

    @property
    def counts(self) -> list[float]:
        return [sum(each) for each in zip(*(part.counts for part in self.parts), strict=False)]

    @property
    def filled(self) -> list[Part]:
        """A part without items has no weight to speak of."""
        return [part for part in self.parts if part.counts[:1] != [0]]

    @property
    def even_weight(self) -> float | None:
        """The one weight that all items got, if they did."""
        weights = [part.got for part in self.filled]
        return weights[0] if weights and is_near(min(weights), max(weights)) else None

    @property
    def short_title(self) -> str:
        term = self.term
        return term.name or os.path.basename(term.source) or term.kind

    @property
    def title(self) -> str:
        term = self.term
        path, _, number = term.source.rpartition(":")
        if not path:
            return f"`{term.name}`" if term.name else f"that ends in {term.kind}"
        place = os.path.basename(term.source)
        if term.name:
            return f"`{term.name}` ({place})"
        line = linecache.getline(path, int(number)).strip()
        is_shown = 0 < len(line) <= _LONGEST_LINE and not term.is_nonlinear
        return f"at {place} (the {term.kind.lower()}{f' in `{line}`' if is_shown else ''})"


def is_near(first: float, second: float, tolerance: float = 2e-5) -> bool:
    return math.isclose(first, second, rel_tol=tolerance)


def series_of(step: Step, model: Step) -> list[Series] | None:
    """In the order of `model`, a full step of the reference. None if the weights cannot be read."""
    summed = step.summed_passes()
    factor = None if summed is None else multiple(whole(step.first.unclipped), summed, SUMS_AGREE)
    parts = [] if factor is None else list(_parts(step, factor / len(step.shares)))
    if not parts or not all(each.terms for each in step.passes):
        return None
    return _by_order(parts, step, model) or _by_source(parts, model)


def _parts(step: Step, factor: float) -> Iterator[Part]:
    for share in step.shares:
        for position, (each, rows) in enumerate(zip(share.passes, share.rows_by_pass())):  # noqa: B905
            for term in each.terms:
                total = None if term.value is None else term.value * term.divisor
                yield Part(
                    share.rank,
                    position,
                    sum(rows) or 1,
                    term,
                    total if term.divisor else 0.0,  # the mean of nothing is not a number
                    term.counts,
                    over(term.weight * factor, term.divisor),
                    factor,
                )


def _by_order(parts: list[Part], step: Step, model: Step) -> list[Series] | None:
    """Where every micro-batch has the same terms, in however many backward passes."""
    kinds = [term.kind for each in model.first.passes for term in each.terms]
    kinds = kinds[: len(kinds) // model.split.accum_steps]
    calls = max(len(model.rows_by_rank[0]) // model.split.accum_steps, 1)
    found: list[list[Part]] = [[] for _ in kinds]
    for share, rows in zip(step.shares, step.rows_by_rank, strict=True):
        own = [part for part in parts if part.rank == share.rank]
        repeats = len(own) // max(len(kinds), 1)
        if [part.term.kind for part in own] != kinds * repeats:
            return None
        if rows and repeats * calls != len(rows):
            return None
        for index, part in enumerate(own):
            position, place = divmod(index, len(kinds))
            size = rows[position * calls] if rows else 1
            found[place].append(replace(part, position=position, rows=size))
    return [Series(each) for each in found]


def _by_source(parts: list[Part], model: Step) -> list[Series] | None:
    """Where a micro-batch may lack a term, or has one for each row."""
    found: dict[tuple[str, str], dict[tuple[int, int], Part]] = {
        (term.source, term.kind): {} for each in model.passes for term in each.terms
    }
    for part in parts:
        own = found.get((part.term.source, part.term.kind))
        if own is None or part.total is None:
            return None
        if (earlier := own.get((part.rank, part.position))) is not None:
            if not is_near(earlier.got, part.got):
                return None
            counts = [sum(each) for each in zip(earlier.counts, part.counts, strict=False)]
            part = replace(part, total=(earlier.total or 0) + part.total, counts=counts)
        own[part.rank, part.position] = part
    return [Series(list(each.values())) for each in found.values()]
