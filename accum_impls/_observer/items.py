"""What one term of a loss adds up: its items, the ways to count them, and their factors."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _torch
from .._loss_graph import reductions
from .._loss_graph.reductions import Term, kind_of
from .._loss_graph.term_weights import mask_totals
from .._torch import Node
from .graph import shape_of
from .interaction import Edge
from .reach import signed
from .records import Signs
from .signs import is_standardized, signs_of_weights
from .vectors import is_assigned_to

_MEAN = 1  # torch's number for that reduction
_VIEWS = ("Alias", "Clone", "ToCopy", "Squeeze", "Unsqueeze", "View", "UnsafeView", "Transpose")
_LINEAR = (*_VIEWS, "Neg", "Mul", "Div", "Sum", "Mean", "MaskedFill", "Where")
_WRITES = ("IndexPut", "IndexPutImpl", "IndexFill")
_LARGEST_FACTOR = 2**24


@dataclass
class Items:
    """The term is their sum × `inner` ÷ `divisor`. `edge` has them before any reduction."""

    counts: dict[str, float]
    edge: Edge | None
    divisor: float = 1.0
    inner: list[float] = field(default_factory=list)
    is_mean: bool = False
    has_targets: bool = False
    is_entropy: bool = False
    classes: int = 1  # that each item of a smoothed cross-entropy adds up
    statistics: list[float] = field(default_factory=list)
    signs: Signs = field(default_factory=dict)


def items_of(term: Term, rows: int) -> Items | None:
    """None for a term that is no sum and no mean."""
    node = term.node
    if hasattr(node, "summed_targets"):
        counts = {"targets": float(node.summed_targets)}
        return Items(counts, node.next_functions[0], has_targets=True, is_entropy=True)
    if term.kind in ("Sum", "Mean"):
        return _of_a_reduction(term, rows)
    if _torch.has_saved(node, "reduction") and not _torch.is_custom_function(node):
        return _of_a_loss(term, rows)
    if term.kind == "Nansum" and not shape_of(node):
        return _of_a_mask(~_torch.saved(node, "self").isnan(), node.next_functions[0])
    if term.kind == "Dot" and (edge := _only_input(node)):
        other = _torch.saved(node, "tensor" if edge == node.next_functions[0] else "self")
        return _of_a_mask(other, edge) if _is_a_mask(other) else None
    return None


def logits_of(term: Term) -> Edge | None:
    """Where the terms of one smoothed or mixed loss come together."""
    edge, is_below_softmax = term.node.next_functions[0], False
    while edge[0] is not None and (below := _only_input(edge[0])):
        kind = kind_of(edge[0])
        if kind not in (_VIEWS if is_below_softmax else (*_LINEAR, "Gather", "LogSoftmax")):
            break
        edge, is_below_softmax = below, is_below_softmax or kind == "LogSoftmax"
    return edge if is_below_softmax or term.kind not in ("Sum", "Mean") else None


def _of_a_mask(mask: Tensor, edge: Edge) -> Items:
    return Items({"mask 0": float(mask.count_nonzero())}, edge, has_targets=True)


def _of_a_loss(term: Term, rows: int) -> Items:
    node, edge = term.node, term.node.next_functions[0]
    edge = edge if edge[0] is not None else node.next_functions[1]
    is_mean, shape = _torch.saved(node, "reduction") == _MEAN, shape_of(*edge)
    if (targets := reductions.target_count(node)) is not None:
        items = Items({"targets": float(targets)}, edge, has_targets=True, is_entropy=True)
        shared = "weight"
    else:
        size = math.prod(shape[:1] if "Margin" in term.kind and "Multi" in term.kind else shape)
        items, shared = (
            Items({"size": size, **({} if is_mean else _leading(size, shape))}, edge),
            "pos_weight",
        )
        masks = reductions.item_weights(term)
        if (
            mask := next((e for e in masks if e.shape == shape and _is_a_mask(e)), None)
        ) is not None:
            total = float(mask.sum(dtype=torch.float64))  # it has made both sides equal
            masked = {"mask": total, **({} if is_mean else _leading(total, shape, "mask"))}
            items.counts |= masked
        items.has_targets = not is_mean and reductions.is_of_a_selection(term)
        if _torch.has_saved(node, "target") and "Entropy" not in term.kind:
            if is_standardized(target := _torch.saved(node, "target")):
                items.signs["normalized"] = 0.0
            is_spread = kind_of(edge[0]) == "Expand" and 0 in target.stride()
            if is_spread and shape == (rows, rows) and _is_each_with_each(edge[0], target):
                items.statistics = [math.nan]
        if (
            _torch.has_saved(node, "weight")
            and (weight := _torch.saved(node, "weight")) is not None
        ):
            items.counts["weights"] = float(weight.expand(shape).sum(dtype=torch.float64))
            if weight.numel() <= _LARGEST_FACTOR:
                items.signs |= signs_of_weights(weight.expand(shape), rows)
    if _torch.has_saved(node, shared) and (weights := _torch.saved(node, shared)) is not None:
        items.statistics = _summary(weights)
    items.is_mean, items.divisor = is_mean, next(iter(items.counts.values())) if is_mean else 1
    return items


def _is_each_with_each(expansion: Node, target: Tensor) -> bool:
    """A column of predictions and a row of targets, or the other way round."""
    is_a_column = shape_of(*expansion.next_functions[0]) == (len(target), 1)
    return target.stride(int(is_a_column)) != 0 and target.stride(int(not is_a_column)) == 0


def _of_a_reduction(term: Term, rows: int) -> Items | None:
    shape, is_mean = term.sizes, term.kind == "Mean"
    size = math.prod(shape)
    items = Items({}, None, size if is_mean else 1, is_mean=is_mean)
    edge, factors, divisors = term.node.next_functions[0], list[Tensor](), list[Tensor]()
    while kind_of(node := edge[0]) in _LINEAR and (below := _only_input(node)):
        kind = kind_of(node)
        if kind == "Div" and below != node.next_functions[0]:
            break
        if kind in ("Mul", "Div"):
            name = "other" if below == node.next_functions[0] else "self"
            factor = torch.as_tensor(_torch.saved(node, name)).detach()
            if not factor.dim():
                items.inner.append(float(factor.double() if kind == "Mul" else 1 / factor.double()))
            elif factor.numel() <= _LARGEST_FACTOR:
                factors.append(factor)
                divisors += [factor] * (kind == "Div")
        elif kind in ("Sum", "Mean"):
            reduced = math.prod(shape_of(*below)) // max(math.prod(shape_of(node)), 1)
            if _reduces_rows(node, rows):  # so the factors so far are those of a whole micro-batch
                items.statistics += [number for each in factors for number in _summary(each)]
                if kind == "Sum" and len(divisors) == len(factors) == 1 and _are_counts(*divisors):
                    items.signs["counts"] = _summary(*divisors)[1]
                size, shape = size * reduced, shape_of(*below)
                items.divisor *= reduced if kind == "Mean" else 1
                items.is_mean |= kind == "Mean"
            elif kind == "Sum" and kind_of(_past_signs(below[0])) == "LogSoftmax":
                items.classes = reduced
        edge = below
    if not shape_of(*edge) or _gathers_scalars(edge[0]):
        return None  # reductions that were only put into a vector
    items.edge = edge
    _count(items, term, shape, size, factors if rows > 1 else [])
    weights = _weights_of(term)
    if any(map(is_standardized, weights)):
        items.signs["normalized"] = 0.0
    for each in (*weights, *(1 / each for each in divisors)):
        items.signs |= signs_of_weights(each, rows)
    if "counts" in items.signs and weights and weights[0].shape == shape:
        by_column = weights[0].double().sum(0).flatten()
        if len(by_column) == divisors[0].numel():  # over the window, these add up to the columns
            items.counts["shares"] = float((by_column / divisors[0].flatten()).sum())
    return items


def _count(
    items: Items, term: Term, shape: tuple[int, ...], size: int, factors: list[Tensor]
) -> None:
    """Fills in each way to count a reduction's `size` items."""
    masks = {f"mask {n}": total for n, total in enumerate(mask_totals(term, size))}
    for each in factors:
        values, total = each[each != 0], float(each.sum(dtype=torch.float64))
        if each.is_floating_point() and len(values) > 1 and abs(total - 1) < 1e-5:
            if bool((values == values[0]).all()):  # a mask ÷ its own sum
                items.inner.append(float(values[0]))
                masks = {"mask 0": len(values)}
            else:
                items.signs["normalized"] = 0.0
    binary = list(filter(_is_a_mask, _weights_of(term)))
    if items.edge and (kept := _not_overwritten(items.edge[0])) is not None:
        alike = [each.flatten() != 0 for each in binary if each.numel() == len(kept)]
        masks, binary = {"mask 0": int(torch.stack([kept, *alike]).all(0).sum())}, [kept]
    items.has_targets = bool(binary) and not items.is_mean
    items.counts = masks if items.has_targets else {"size": size, **masks}
    if not items.is_mean:
        items.counts |= _leading(next(iter(items.counts.values())), shape)


def _weights_of(term: Term) -> list[Tensor]:
    return [each for each in reductions.item_weights(term) if each.numel() <= _LARGEST_FACTOR]


def _not_overwritten(node: Node) -> Tensor | None:
    """The items that `losses[padding] = 0` leaves, flat. None if the node does something else."""
    slopes = None
    while kind_of(node) in _WRITES or is_assigned_to(node):
        if _only_input(node) != node.next_functions[0]:
            break
        output = _torch.outputs_of(node)[0]
        if slopes is None:
            slopes = torch.ones(output.shape, dtype=output.dtype, device=output.device)
        slopes = found[0] if isinstance(found := node(slopes), tuple) else found
        node = node.next_functions[0][0]
    return slopes.flatten() != 0 if slopes is not None and _is_a_mask(slopes) else None


def _only_input(node: Node) -> Edge | None:
    present = [edge for edge in node.next_functions if edge[0] is not None]
    return present[0] if len(present) == 1 else None


def _past_signs(node: Node) -> Node:
    return _past_signs(node.next_functions[0][0]) if kind_of(node) == "Neg" else node


def _reduces_rows(node: Node, rows: int) -> bool:
    if not _torch.has_saved(node, "dim"):
        return True
    ndim = len(shape_of(*node.next_functions[0]))
    axes = [signed(each) % ndim for each in _torch.saved(node, "dim") or range(ndim)]
    return 0 in axes and math.prod(shape_of(node)) != rows  # or time came first


def _gathers_scalars(node: Node) -> bool:
    """As DataParallel does with its devices' losses, and an all-gather with those of the ranks."""
    if is_assigned_to(node) and len(shape_of(node)) == 1:
        return any(each is not None and not shape_of(each) for each, _ in node.next_functions)
    if kind_of(node) not in ("Cat", "Gather", "Stack") or len(shape_of(node)) != 1:
        return False
    below = [each for each, _ in node.next_functions if each is not None]
    while below and kind_of(below[0]) in ("Unsqueeze", "View"):
        below = [below[0].next_functions[0][0]]
    return bool(below) and not shape_of(below[0])


def _leading(count: float, shape: tuple[int, ...], name: str = "count") -> dict[str, float]:
    """A box of four numbers may count as one, and so may a row."""
    sizes = (math.prod(shape[start:]) for start in range(len(shape) - 1, 0, -1))
    return {f"{name} over {n + 1} axes less": count / max(each, 1) for n, each in enumerate(sizes)}


def _is_a_mask(factor: Tensor) -> bool:
    """Dropout's has other values than 0 and 1."""
    return (
        factor.dtype == torch.bool
        or not factor.dim()
        or bool(((factor == 0) | (factor == 1)).all())
    )


def _are_counts(values: Tensor) -> bool:
    """Perhaps with a small number that guards against 0."""
    return bool(((values - values.round()).abs() < 1e-3).all())


def _summary(values: Tensor) -> list[float]:
    flat = values.detach().double().flatten()
    return [float(flat.sum()), float(flat.cumsum(0).sum())]
