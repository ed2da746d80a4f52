"""What is noted of each micro-batch's loss. Plain numbers, so that the ranks can exchange them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

_MOST_FACTORS_IN_A_DIVISOR = 4


@dataclass(frozen=True)
class Mean:
    """One way to read a term: `coefficient` × its sum ÷ `count`. Any coefficient fits 0 targets."""

    count: float
    coefficient: float | None


@dataclass
class TermRecord:
    """The term is the product of `factors` × a sum over items."""

    factors: list[float]
    counts: dict[str, float]  # the numbers that could be called the count of those items
    means: dict[str, Mean] = field(default_factory=dict)  # the likeliest first
    is_empty: bool = False
    class_weights: list[float] = field(default_factory=list)
    has_normalized_weights: bool = False
    group: int = 0  # the terms of a group share one backward pass

    @property
    def weight(self) -> float:
        return abs(math.prod(self.factors))


@dataclass
class Record:
    terms: list[TermRecord]
    loss: float = 0.0
    obstacle: str | None = None
    outermost: float | None = None  # the constant that the whole loss was last multiplied by
    ends_in_a_division: bool = False

    def size(self, group: int) -> float:
        """The factor that turns the group's first term back into its sum."""
        if self.obstacle is not None and not self.terms:
            return 1.0
        filled = (each for each in self.terms if each.group == group and not each.is_empty)
        return next((1 / each.weight for each in filled), 0.0)


def coefficient_beside(factors: list[float], wanted: float) -> float | None:
    """What is left of the factors, if some of them multiply to `wanted`."""
    for chosen in _subsets(len(factors)):
        if same(abs(math.prod(factors[place] for place in chosen)), wanted):
            return abs(math.prod(f for place, f in enumerate(factors) if place not in chosen))
    return None


def same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _subsets(size: int) -> Iterator[tuple[int, ...]]:
    for length in range(1, min(size, _MOST_FACTORS_IN_A_DIVISOR) + 1):
        yield from combinations(range(size), length)
