"""One term under judgement, and the verifier's formulas for its weights."""

import math
from dataclasses import dataclass

import torch

from accum_impls.verify._diagnosis.evidence import Column, combine, table
from accum_impls.verify._diagnosis.fit import Sample
from accum_impls.verify._diagnosis.formulas import EXACT, Weighting, with_fixed_k
from accum_impls.verify._faults import Finding, Weight
from accum_impls.verify._sketch import BUCKETS
from accum_impls.verify._watch.window import Part, Series, Window

OF_K = ("not_divided", "divided_twice")
OWN_COUNT = "Divide each micro-batch's sum by the whole window's count of the items in that sum."


@dataclass(frozen=True)
class Case:
    """A term, and what else is known. `history` has the same term in other steps."""

    series: Series
    window: Window
    usual_k: int
    history: list[Series]

    @property
    def others(self) -> list[Series]:
        own = (each for each in self.window.series if each is not self.series)
        return [each for each in own if each.term["form"] != "penalty"]

    @property
    def is_alone(self) -> bool:
        return not self.others and self.series.term["form"] != "penalty"

    @property
    def scale(self) -> float:
        """What the term's mean over the window was multiplied by."""
        return self.series.weight * self.series.count

    def is_of_the_split(self, factor: float) -> bool:
        sizes = {self.window.k, self.usual_k, self.window.ranks} - {0, 1}
        return any(
            self.series.is_near(factor, size**power) for size in sizes for power in (1, -1, -2)
        )


def is_divided_by(series: Series, number: float) -> int:
    return sum(series.is_near(each, number) for each in series.term["divisors"])


def is_multiplied_by(series: Series, number: float) -> int:
    written = sum(series.is_near(each, number) for each in series.term["constants"])
    return written - is_divided_by(series, 1 / number)


def is_whole(series: Series, number: float) -> bool:
    return math.isfinite(number) and round(number) > 1 and series.is_near(number, round(number))


def sample_of(series: Series, coefficient: float, name: str | None = None) -> Sample:
    """Only the weights are known, so any direction of its own will do for each part."""
    columns, parts = [], series.parts[:BUCKETS]
    for number, part in enumerate(parts):
        count = part.term["counts"].get(name or "", part.count)
        gradient = torch.zeros(BUCKETS, dtype=torch.float64, device="cpu")
        gradient[number] = count
        columns.append(Column(part.place[0], part.position, "loss", count, part.rows, 0, gradient))
    observed = combine(columns, _got(parts, columns, coefficient))
    return Sample(columns, observed, max(series.noise, series.term["noise"], 1e-5))


def _got(parts: list[Part], columns: list[Column], coefficient: float) -> list[float]:
    return [p.got / coefficient if c.count else 0.0 for p, c in zip(parts, columns, strict=False)]


def table_of(series: Series, coefficient: float) -> tuple[Weight, ...]:
    columns = sample_of(series, coefficient).columns
    return table(columns, _got(series.parts, columns, coefficient))


def by_formula(case: Case, coefficient: float, name: str | None = None) -> Finding | None:
    series, k, ranks = case.series, case.window.k, case.window.ranks
    sample = sample_of(series, coefficient, name)
    short = [with_fixed_k(case.usual_k, k, of_means=each) for each in (False, True)]
    fitting: list[Weighting] = [
        each
        for each in (*short * (k < case.usual_k), *EXACT)
        if (k > 1 or each.cause not in OF_K) and sample.fits(sample.weights_under(each))
    ]
    if {"world_size_factor"} < {each.cause for each in fitting}:  # k equals the number of ranks
        is_large = case.scale > coefficient
        of_k = not is_multiplied_by(series, ranks) if is_large else is_divided_by(series, k) > 0
        fitting = [each for each in fitting if (each.cause != "world_size_factor") == of_k]
    if not fitting:
        return None
    best = fitting[0]
    return Finding(
        best.cause,
        best.explanation,
        table(sample.columns, sample.weights_under(best)),
        fix=best.fix,
    )
