"""Each micro-batch's own gradient, and fitting an observed gradient to those."""

from dataclasses import dataclass

import torch
from torch import Tensor

from accum_impls.verify._faults import Weight
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._session import Observation
from accum_impls.verify._sketch import BUCKETS, sketch
from accum_impls.verify._subject import Twin

# Beyond this, micro-batch gradients are so alike that a fit cannot tell their weights apart.
_WORST_CONDITION = 1e6
# Rounding points in none of the parts' directions, so a fit leaves nearly all of it.
_LEFT_BY_WEIGHTS = 1 / 3


@dataclass(frozen=True)
class Seen:
    """A window that the strategy has run, beside the full batch's sketch and loss."""

    layout: Layout
    observation: Observation
    is_right: bool
    right: Tensor
    loss: float


@dataclass(frozen=True, eq=False)
class Column:
    """One term of one micro-batch, with its summed loss and the sketch of that sum's gradient."""

    rank: int
    position: int
    term: str
    count: float
    rows: int
    loss: float
    gradient: Tensor


def columns_of(twin: Twin, layout: Layout) -> list[Column]:
    terms = twin.subject.counts(layout.micro_batches)
    columns = []
    for rank, pieces in enumerate(layout.by_rank):
        for position, piece in enumerate(pieces):
            counts, rows = twin.subject.counts([piece]), rows_in(piece) or 1
            for term in terms:
                alone = {name: float(name == term) for name in terms}
                result = twin.gradient([twin.weighted(piece, alone)])
                numbers = counts.get(term, 0.0), rows, result.loss
                columns.append(Column(rank, position, term, *numbers, sketch(result.gradient)))
                del result  # or it would stay through the next pass
    return columns


def totals_of(columns: list[Column]) -> dict[str, float]:
    terms = dict.fromkeys(column.term for column in columns)
    return {term: sum(each.count for each in columns if each.term == term) for term in terms}


def right_weights(columns: list[Column]) -> list[float]:
    totals = totals_of(columns)
    return [over(1, totals[column.term]) for column in columns]


def combine(columns: list[Column], weights: list[float]) -> Tensor:
    total = torch.zeros(BUCKETS, dtype=torch.float64)
    for column, weight in zip(columns, weights, strict=True):
        if weight:
            total += weight * column.gradient
    return total


def same(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first - second).norm() <= tolerance * second.norm())


def multiple(observed: Tensor, base: Tensor, tolerance: float) -> float | None:
    """The factor that makes `base` into `observed`, if one does."""
    factor = over((observed @ base).item(), (base @ base).item())
    return factor if factor and same(factor * base, observed, tolerance) else None


def least_squares(vectors: list[Tensor], observed: Tensor) -> list[float] | None:
    """The nearest weights, with 0 for a vector of zeros. None where they are not determined."""
    matrix = torch.stack(vectors, dim=1)
    norms = matrix.norm(dim=0)
    used = norms > 0
    if not (used.any() and norms.isfinite().all() and used.sum() <= BUCKETS // 4):
        return None
    solved = torch.linalg.lstsq(matrix[:, used] / norms[used], observed[:, None], driver="gelsd")
    if not solved.singular_values[0] <= _WORST_CONDITION * solved.singular_values[-1]:
        return None
    weights = torch.zeros_like(norms)
    weights[used] = solved.solution[:, 0] / norms[used]
    return weights.tolist()


def is_reweighted(parts: list[Tensor], right: Tensor, observed: Tensor) -> bool:
    """Whether other weights for the parts explain most of the difference."""
    matrix, difference = torch.stack(parts, dim=1), observed - right
    if not difference.isfinite().all() or len(parts) > BUCKETS // 4:
        return False
    weights = torch.linalg.lstsq(matrix, difference[:, None], driver="gelsd").solution
    return same((matrix @ weights)[:, 0], difference, _LEFT_BY_WEIGHTS)


def table(
    columns: list[Column], got: list[float] | None, due: list[float] | None = None
) -> tuple[Weight, ...]:
    """Weights of sums, shown as weights of means, which add up to 1 where they are right."""
    if got is None:
        return ()
    rows = zip(columns, got, due or right_weights(columns), strict=True)
    return tuple(
        Weight(c.rank, c.position + 1, c.term, c.count, _tidy(a * c.count), b * c.count)
        for c, a, b in rows
    )


def over(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _tidy(weight: float) -> float:
    return 0.0 if abs(weight) < 1e-13 else weight
