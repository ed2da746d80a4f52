"""Signs that a loss uses a statistic of its micro-batch that has no gradient."""

from itertools import islice

from torch import Tensor

from accum_impls import _torch
from accum_impls._loss_graph.reductions import Term, item_weights

_CLOSE = 1e-3  # whitening adds a small number to the spread
_MOST_WEIGHTS = 2**20


def class_weights_of(term: Term) -> list[float]:
    """Checksums, which have to be the same in each micro-batch."""
    name = "weight" if term.kind.startswith("NllLoss") else "pos_weight"
    weights = _torch.saved(term.node, name) if _torch.has_saved(term.node, name) else None
    if weights is None or weights.dim() > 1:
        return []
    return [float(each.sum()) for each in (weights, weights.flatten().cumsum(0))]


def has_normalized_weights(term: Term) -> bool:
    """As whitened advantages are, or weights that were divided by their mean."""
    return any(map(_is_normalized, islice(item_weights(term), 4)))


def scale_of(factor: Tensor, is_averaged: bool) -> float | None:
    """A number, or the one in a mask that was divided by its own mean or sum."""
    if not factor.dim():
        return float(factor)
    if not factor.is_floating_point() or factor.numel() > _MOST_WEIGHTS:
        return None
    values = factor[factor != 0].unique()
    total = float(factor.double().mean() if is_averaged else factor.double().sum())
    is_scaled = len(values) == 1 and values != 1 and abs(total - 1) < 1e-6
    return float(values) if is_scaled else None


def before_broadcasting(weights: Tensor) -> Tensor:
    return weights[tuple(slice(None if each else 1) for each in weights.stride())]


def _is_normalized(weights: Tensor) -> bool:
    if not weights.is_floating_point() or weights.numel() > _MOST_WEIGHTS:
        return False
    weights = before_broadcasting(weights)
    values = weights[weights != 0].double()
    if len(values) < 2 or (values.abs() == 1).all() or (values == values[0]).all():
        return False
    mean, spreads = float(values.mean()), (float(values.std(correction=n)) for n in (0, 1))
    is_whitened = abs(mean) < _CLOSE and any(abs(each - 1) < _CLOSE for each in spreads)
    return is_whitened or any(
        abs(each - 1) < 1e-6 for each in (mean, float(weights.double().mean()))
    )
