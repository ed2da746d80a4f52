"""The wrong weightings that have a name, as formulas for the weight of a micro-batch's sum."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from accum_impls.verify._diagnosis.evidence import Column, over


@dataclass(frozen=True)
class Tally:
    """The numbers that a strategy could have made one micro-batch's weight from."""

    count: float
    rank_count: float
    total: float
    rows: int
    rank_rows: int
    all_rows: int
    k: int  # micro-batches on its rank
    all_k: int
    filled: int  # those of its rank that have targets
    ranks: int


@dataclass(frozen=True)
class Weighting:
    cause: str
    explanation: str
    formula: Callable[[Tally], float]
    fix: str | None = None  # if the cause's usual one does not apply

    def weights(self, tallies: list[Tally]) -> list[float]:
        return [self.formula(tally) for tally in tallies]


def tallies_of(columns: list[Column]) -> list[Tally]:
    counts, rows, pieces, filled = (Counter[tuple[str, int | None]]() for _ in range(4))
    for column in columns:
        for key in ((column.term, column.rank), (column.term, None)):
            counts.update({key: column.count})
            rows[key] += column.rows
            pieces[key] += 1
            filled[key] += column.count > 0
    ranks = len({column.rank for column in columns})
    return [
        Tally(
            column.count,
            counts[own := (column.term, column.rank)],
            counts[whole := (column.term, None)],
            column.rows,
            rows[own],
            rows[whole],
            pieces[own],
            pieces[whole],
            filled[own],
            ranks,
        )
        for column in columns
    ]


_BY_K = "Each micro-batch was divided by its own count, and those means were averaged."
_BY_ROWS = "Each micro-batch was divided by its own count, and weighted by its number of rows."
_PER_RANK = "Each rank divided by its own count, not by that of all ranks."

# Averaging over the ranks is part of each formula. Of two that fit alike, the first is named.
MEANS = [
    Weighting("mean_of_means", _BY_K, lambda t: over(1, t.count * t.k * t.ranks)),
    Weighting("mean_of_means", _BY_K, lambda t: over(1, t.count * t.all_k)),
    Weighting("mean_of_means", _BY_K, lambda t: over(1, t.count * t.filled * t.ranks)),
    Weighting("mean_of_means", _BY_ROWS, lambda t: over(t.rows, t.count * t.all_rows)),
    Weighting("mean_of_means", _BY_ROWS, lambda t: over(t.rows, t.count * t.rank_rows * t.ranks)),
]
# On equal micro-batches these are only a miscount, so they are tried after a uniform factor.
MISCOUNTED_MEANS = [
    Weighting(
        "mean_of_means",
        "Each micro-batch was divided by its own count plus one for each row, as counting before "
        "the shift gives, and those means were averaged.",
        lambda t: over(1, (t.count + t.rows) * t.k * t.ranks),
    ),
    Weighting(
        "mean_of_means",
        "Each micro-batch's sum was divided by its own number of rows, and those were averaged.",
        lambda t: over(1, t.rows * t.k * t.ranks),
    ),
]
PER_RANK = Weighting("per_rank_denominator", _PER_RANK, lambda t: over(1, t.rank_count * t.ranks))

_SUMMED = "The micro-batches' means were summed and never divided by k."
_K_TIMES = "The gradient is k times too large, as when the means are summed and never divided."
_UNDIVIDED = "The summed losses were never divided by any count."
_TWICE = "The loss was divided by the window's count, and then by k as well."

_CLAMPED = "count is below 1, as class weights allow, and was raised to 1."
_GUARD = "Guard only a count of zero, as in count.where(count > 0, 1), and not with clamp(min=1)."

EXACT = [
    Weighting(
        "miscounted_denominator", f"The window's {_CLAMPED}", lambda t: 1 / max(t.total, 1), _GUARD
    ),
    Weighting(
        "miscounted_denominator",
        f"A micro-batch's {_CLAMPED}",
        lambda t: over(min(t.count, 1), t.total),
        _GUARD,
    ),
    Weighting("not_divided", _SUMMED, lambda t: over(1, t.count * t.ranks)),
    Weighting("not_divided", _SUMMED, lambda t: over(1, t.count)),
    Weighting("not_divided", _K_TIMES, lambda t: over(t.k, t.total)),
    Weighting("not_divided", _K_TIMES, lambda t: over(t.all_k, t.total)),
    Weighting("not_divided", _UNDIVIDED, lambda t: 1 / t.ranks),
    Weighting("not_divided", _UNDIVIDED, lambda t: 1),
    Weighting("divided_twice", _TWICE, lambda t: over(1, t.total * t.k)),
    Weighting("divided_twice", _TWICE, lambda t: over(1, t.total * t.all_k)),
    Weighting(
        "divided_twice",
        "Each micro-batch's mean was divided by k twice.",
        lambda t: over(1, t.count * t.k**2 * t.ranks),
    ),
    Weighting(
        "world_size_factor",
        "The gradient is too small by the number of ranks: their averaging was not undone.",
        lambda t: over(1, t.total * t.ranks),
    ),
    Weighting(
        "world_size_factor",
        "The gradient is too large by the number of ranks: their averaging was undone twice.",
        lambda t: over(t.ranks, t.total),
    ),
    Weighting(
        "world_size_factor",
        "The gradient was divided by the number of ranks where it had to be multiplied.",
        lambda t: over(1, t.total * t.ranks**2),
    ),
    PER_RANK,
    *MEANS,
]


def with_fixed_k(full: int, k: int, *, of_means: bool) -> Weighting:
    explanation = f"The window has {k} micro-batches, and was divided as if it had {full}."
    if of_means:
        explanation += " Each was also divided by its own count."
        return Weighting("short_window", explanation, lambda t: over(1, t.count * full * t.ranks))
    return Weighting("short_window", explanation, lambda t: over(t.k, t.total * full))
