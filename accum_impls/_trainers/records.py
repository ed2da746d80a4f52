"""What is noted of each micro-batch's loss. Plain numbers, so that the ranks can exchange them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

MAIN = ""  # the group of terms whose gradient goes straight into `.grad`
GIVE_A_COUNT = "If it is a mean, pass make_exact a count= that gives its denominator for a batch."
_MOST_FACTORS_IN_A_DIVISOR = 4


@dataclass(frozen=True)
class Mean:
    """One way to read a term: `coefficient` × its sum ÷ `count`. Any coefficient fits 0 targets."""

    count: float
    coefficient: float | None


@dataclass
class TermRecord:
    """The term is the product of `factors` × a sum over items."""

    name: str  # its operation, and its number among those of that operation
    factors: list[float]
    counts: dict[str, float]  # the numbers that could be called the count of those items
    means: dict[str, Mean] = field(default_factory=dict)  # the likeliest first
    is_empty: bool = False
    class_weights: list[float] = field(default_factory=list)
    has_normalized_weights: bool = False
    whole_factors: list[float] = field(default_factory=list)
    repair: float = 1.0  # for its gradient, where it was divided by a miscount
    group: str = MAIN  # the terms of a group share one backward pass

    @property
    def weight(self) -> float:
        return abs(math.prod(self.factors))

    def may_be_a_sum(self, name: str, coefficient: float | None) -> bool:
        """Whether it is a mean × its own count, or × the number of rows."""
        sizes = (self.counts.get(name), self.counts.get("rows"))
        is_multiplied = any(each > 1 and each in sizes for each in self.whole_factors)
        return is_multiplied and not same(coefficient or 0, 1)


@dataclass
class Record:
    terms: list[TermRecord]
    losses: dict[str, float] = field(default_factory=dict)  # each group's part
    penalties: list[float] = field(default_factory=list)  # their coefficients
    divisors: list[float] = field(default_factory=list)  # of the terms, but not the outermost
    obstacle: str | None = None
    outermost: float | None = None  # the constant that the whole loss was last multiplied by
    ends_in_a_division: bool = False
    has_several_terms: bool = False

    def size(self, group: str = MAIN) -> float:
        """The factor that turns the group's first term back into its sum."""
        if self.obstacle is not None and not self.terms:
            return 1.0
        filled = (each for each in self.terms if each.group == group and not each.is_empty)
        return next((1 / each.weight for each in filled), 0.0)


def others_than(factors: list[float], wanted: float) -> list[float] | None:
    """The factors that are left, if some of them multiply to `wanted`."""
    for chosen in _subsets(len(factors)):
        if same(abs(math.prod(factors[place] for place in chosen)), wanted):
            return [each for place, each in enumerate(factors) if place not in chosen]
    return None


def same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _subsets(size: int) -> Iterator[tuple[int, ...]]:
    for length in range(1, min(size, _MOST_FACTORS_IN_A_DIVISOR) + 1):
        yield from combinations(range(size), length)
