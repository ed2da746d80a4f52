"""One optimizer step on all ranks: its micro-batches, and each term's weight in them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from accum_impls._observer.records import PassRecord, StepRecord, TermRecord
from accum_impls.verify._policy import NEGLIGIBLE
from accum_impls.verify._watch.summation import Place, Summation

# Of a weight, which has been through a few operations in fp32.
_NOISE = 5 * NEGLIGIBLE


@dataclass(frozen=True)
class Part:
    """A term in one micro-batch. `got` is each item's weight in the step's gradient."""

    place: Place
    position: int  # among its rank's micro-batches
    rows: int
    term: TermRecord
    got: float

    @property
    def count(self) -> float:
        return next(iter(self.term["counts"].values()))


@dataclass(frozen=True)
class Series:
    """One term over a window, on all ranks."""

    key: tuple[str, str, int]
    parts: list[Part]
    noise: float  # of a factor that all parts share

    @property
    def filled(self) -> list[Part]:
        return [part for part in self.parts if any(part.term["counts"].values())]

    @property
    def term(self) -> TermRecord:
        return max(self.filled or self.parts, key=lambda part: bool(part.term["name"])).term

    @property
    def title(self) -> str:
        return self.term["name"] or f"{self.key[1]} {self.key[2] + 1}"

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @cached_property
    def counts(self) -> dict[str, float]:
        """By each way of counting that all micro-batches allow."""
        own = [part.term["counts"] for part in self.filled]
        names = [name for name in (own[0] if own else ()) if all(name in each for each in own)]
        return {name: sum(each[name] for each in own) for name in names}

    @property
    def count(self) -> float:
        return sum(part.count for part in self.parts)

    @property
    def is_even(self) -> bool:
        weights, noise = [p.got for p in self.filled], max(p.term["noise"] for p in self.parts)
        return math.isclose(min(weights), max(weights), rel_tol=max(noise, _NOISE))

    @property
    def weight(self) -> float:
        """The items' mean weight."""
        shares = [part.count or 1e-9 for part in self.filled]
        return sum(p.got * n for p, n in zip(self.filled, shares, strict=True)) / sum(shares)

    def is_near(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=max(self.noise, self.term["noise"], _NOISE))


@dataclass(frozen=True)
class Window:
    records: list[StepRecord]
    summation: Summation

    @property
    def first(self) -> StepRecord:
        return self.records[0]

    @property
    def ranks(self) -> int:
        return len(self.records)

    @cached_property
    def kept(self) -> list[tuple[Place, PassRecord]]:
        """The passes whose gradient the step has."""
        return [each for each in self.passes if self.summation.factors.get(each[0], 1)]

    @cached_property
    def passes(self) -> list[tuple[Place, PassRecord]]:
        """Without those that only make the ranks sync."""
        found = ((each["rank"], enumerate(each["passes"])) for each in self.records)
        return [
            ((rank, position), one)
            for rank, own in found
            for position, one in own
            if self.summation.arrived[rank, position].any()
            or any(term["form"] == "sum" for term in one["terms"])
        ]

    @cached_property
    def sites(self) -> list[str]:
        """Those that alternate in a micro-batch of several passes. A line for no_sync does not."""
        made = Counter(one["site"] for (rank, _), one in self.kept if not (rank or one["aside"]))
        return (
            list(made)
            if len(made) > 1 and len(set(made.values())) == 1 < min(made.values())
            else []
        )

    @cached_property
    def micro_batches(self) -> list[tuple[Place, PassRecord]]:
        """Each by its first pass. One on cached encodings has no rows of its own."""
        own = [each for each in self.kept if each[1]["site"] in self.sites[:1] or not self.sites]
        own = [each for each in own if not each[1]["aside"]]
        return [each for each in own if each[1]["rows"]] or own

    @cached_property
    def k(self) -> int:
        return max(Counter(rank for (rank, _), _ in self.micro_batches).values(), default=0)

    @property
    def rows(self) -> list[int]:
        return [one["rows"] for _, one in self.micro_batches]

    @cached_property
    def series(self) -> list[Series]:
        found: dict[tuple[str, str, int], list[Part]] = {}
        positions = Counter[tuple[int, str]]()
        for place, one in self.kept:
            site, numbers = f"{one['site'] if self.sites else ''} {one['aside']}", Counter[str]()
            for term in one["terms"]:
                kind = term["kind"] if term["form"] != "penalty" else f"penalty {term['kind']}"
                got = term["weight"] * self.summation.factors.get(place, 1)
                part = Part(place, positions[place[0], site], one["rows"], term, got)
                found.setdefault((site, kind, numbers[kind]), []).append(part)
                numbers[kind] += 1
            positions[place[0], site] += 1
        series = (Series(key, parts, self.summation.noise) for key, parts in found.items())
        return [each for each in series if each.filled]

    @property
    def has_one_layout(self) -> bool:
        """Whether the terms of one kind can be told apart by their order."""
        sizes: dict[tuple[str, str], set[int]] = {}
        for each in self.series:
            sizes.setdefault(each.key[:2], set()).add(len(each.parts))
        return all(len(each) == 1 for each in sizes.values())

    def without_late_factors(self) -> "Window":
        """As backward left it."""
        factors = dict.fromkeys(self.summation.factors, 1 / self.ranks / self.first["loss_scale"])
        return Window(self.records, replace(self.summation, factors=factors, noise=0.0))
