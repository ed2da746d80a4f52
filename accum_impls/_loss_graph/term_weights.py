"""What a backward pass does with each term of a loss: its value, its count and its weight.

The graph keeps no values, so whoever sees a reduction being computed labels it. The audit's probe
takes a copy of this module, so it imports only torch and, by relative names, its two neighbours.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import Node
from .reductions import (
    Term,
    depends_on_the_batch,
    inner_factors,
    is_of_a_selection,
    item_weights,
    kind_of,
    stacks_scalars,
    terms_of,
)

_LABEL = "accum_impls.label"
# Larger tensors are distributions over a vocabulary, and no masks.
_LARGEST_MASK = 2**24
_NONLINEAR = ("Amax", "LinalgVectorNorm", "Logsumexp", "Max", "Median", "Min", "Norm", "Std", "Var")


@dataclass(frozen=True)
class _Label:
    kind: str
    source: str
    value: Tensor
    shape: tuple[int, ...]
    divisor: Tensor | float
    counts: tuple[Tensor | float, ...]
    classes: int = 0


@dataclass
class Reading:
    """The loss has `weight` × `value`, and `value` is a sum of items of `shape` ÷ `divisor`.

    `counts` are the numbers that could rightly be called the count of those items, the likeliest
    first. A term without a label has none, and no value. `weight` is known after backward.
    """

    kind: str
    constants: list[float]
    is_penalty: bool  # it reads the weights, and no rows
    is_nonlinear: bool = False  # in its items, as the root of a mean is
    has_a_threshold: bool = False  # which its value may not have reached yet
    source: str = ""
    value: float | None = None
    shape: list[int] = field(default_factory=list)
    divisor: float = 1.0
    counts: list[float] = field(default_factory=list)
    classes: int = 0
    weight: float = 0.0
    mask_scale: float = 1.0  # the one number in a mask that holds only it and zeros


def label_reduction(result: Tensor, kind: str, items: Tensor, source: str) -> None:
    """For a "sum" or a "mean"."""
    if result.dim() or result.grad_fn is None or not items.dim():
        return
    if items.grad_fn is None or not stacks_scalars(items.grad_fn):
        size, filled = items.numel(), items.detach().count_nonzero()
        divisor = size if kind == "mean" else 1
        label = _Label(kind, source, result.detach().clone(), items.shape, divisor, (filled,))
        _attach(label, result.grad_fn)


def label_loss(result: Tensor, kind: str, arguments: Mapping[str, Any], source: str) -> None:
    """For a loss of torch.nn.functional, with all its arguments by name."""
    if result.dim() or result.grad_fn is None:
        return
    given, target, classes = next(iter(arguments.values())), arguments.get("target"), 0
    size, shape = given.numel(), tuple(given.shape)
    counts: tuple[Tensor | float, ...] = (size,)
    if kind in ("cross_entropy", "nll_loss"):
        classes = given.shape[1] if given.dim() > 1 else len(given)
        size //= classes
        shape = (size,)
        counts = (size if target is None or target.is_floating_point() else _targets(arguments),)
    elif kind == "ctc_loss":
        counts = (size := len(arguments["input_lengths"]),)
    elif isinstance(target, Tensor) and target.shape == given.shape:
        # A mask may have made both sides equal, and a detector divides by its positives.
        counts = (size, (given != target).sum(), target.detach().sum(dtype=torch.float64))
    divisor = {"mean": counts[0], "batchmean": given.shape[:1].numel()}.get(arguments["reduction"])
    if arguments["reduction"] == "batchmean":
        counts = (divisor or 0, *counts)
    value, divisor = result.detach().clone(), 1 if divisor is None else divisor
    _attach(_Label(kind, source, value, shape, divisor, counts, classes), result.grad_fn)


def labelled_terms(loss: Tensor) -> list[Term]:
    """A labelled loss is one term, whatever it adds up inside."""
    terms = terms_of(loss, is_whole=lambda node: _LABEL in node.metadata)
    return list({term.node: term for term in terms}.values())


def read(terms: list[Term]) -> list[Reading]:
    """Call it before backward, which frees what it reads and fills in the weights."""
    readings = []
    for term in terms:
        others = [each.node for each in terms if each is not term]
        is_penalty = bool(others) and not depends_on_the_batch(term.node, others)
        reading = Reading(term.kind, list(term.constants), is_penalty)
        inner = 1.0
        if (label := term.node.metadata.get(_LABEL)) is not None:
            reading.kind, reading.source = label.kind, label.source
            reading.shape = list(label.shape)
            reading.value, reading.divisor = float(label.value), float(label.divisor)
            reading.counts, reading.classes = [*map(float, label.counts)], label.classes
            if label.kind in ("sum", "mean"):
                reading.counts[:0] = mask_totals(term, math.prod(label.shape))
                numbers, reading.mask_scale = _scales(term)
                reading.constants += numbers
                reading.value /= (inner := math.prod(numbers))
        elif not (is_penalty or term.is_opaque or term.kind == "Where"):
            scalars = list(_scalars_below(term.node))
            labels = [each.metadata[_LABEL] for each in scalars if _LABEL in each.metadata]
            reading.source = labels[0].source if labels else ""
            reading.is_nonlinear = bool(labels) or any(kind_of(e) in _NONLINEAR for e in scalars)
            reading.has_a_threshold = bool(labels) and has_a_threshold(term.node)
        _await_weight(term.node, reading, inner)
        readings.append(reading)
    return readings


def _attach(label: _Label, node: Node) -> None:
    node.metadata[_LABEL] = label


def _await_weight(node: Node, reading: Reading, inner: float) -> None:
    def arrive(gradients: tuple[Tensor | None, ...]) -> None:
        handle.remove()
        scalars = [each for each in gradients if each is not None and each.numel() == 1]
        reading.weight = inner * float(scalars[0]) if scalars else 0.0

    handle = node.register_prehook(arrive)


def _scales(term: Term) -> tuple[list[float], float]:
    """The numbers that were applied before the reduction, and a mask's scale."""
    numbers, mask_scale = [], 1.0
    for each in inner_factors(term):
        if not each.dim():
            numbers.append(float(each))
        elif each.numel() <= _LARGEST_MASK and len(values := each[each != 0].unique()) == 1:
            mask_scale *= float(values)
    return [each for each in numbers if each and math.isfinite(each)], mask_scale


def _scalars_below(node: Node) -> Iterator[Node]:
    """Down to the reductions, which are included."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if (
            node is not None
            and node not in seen
            and not any(m.shape for m in _torch.outputs_of(node))
        ):
            seen.add(node)
            yield node
            if _LABEL not in node.metadata:
                pending += (following for following, _ in node.next_functions)


def has_a_threshold(node: Node) -> bool:
    """A floor above zero, as free bits and flooding set. A cap or a floor of 0 is only a guard."""
    kind, below = kind_of(node), node.next_functions[0][0]
    if (
        kind in ("Clamp", "ClampMin")
        and _torch.saved(node, "min") is not None
        and _torch.saved(node, "min") > 0
    ):
        return True
    if kind == "Maximum":
        return bool((_torch.saved(node, "other" if below else "self")) > 0)
    is_shifted = below is not None and kind_of(below) in ("Add", "Sub", "Rsub")
    is_by_a_constant = is_shifted and sum(e is not None for e, _ in below.next_functions) == 1
    return kind in ("Abs", "Clamp", "ClampMin", "Relu") and is_by_a_constant


def _targets(arguments: Mapping[str, Any]) -> Tensor:
    target, weights = arguments["target"], arguments["weight"]
    is_target = target != arguments["ignore_index"]
    if weights is None:
        return is_target.sum()
    return (weights.detach().double()[target.long() * is_target] * is_target).sum()


def mask_totals(term: Term, size: int) -> Iterator[float]:
    """The numbers that could be called the count of a sum's `size` items, the likeliest first."""
    small = [each for each in item_weights(term) if each.numel() <= _LARGEST_MASK]
    if small and not is_of_a_selection(term):
        for _, alike in groupby(small, Tensor.numel):
            yield from _totals(list(alike))
        if small[0].numel() == size:
            return
    yield size


def _totals(factors: list[Tensor]) -> Iterator[float]:
    """What a mask hides is never counted. Zeros that hold for whole rows may be rewards."""
    flat = [each.detach().double().flatten() for each in factors]
    is_binary = [bool(((each == 0) | (each == 1)).all()) for each in flat]
    binary = masks = everything = torch.ones_like(flat[0])
    for number, each in enumerate(flat):
        everything = everything * each
        if is_binary[number]:
            binary = binary * each
            masks = masks if 0 in factors[number].stride() else masks * each
    yield from (float(each.sum()) for each in (binary, masks, everything))
    yield from (float((masks * each).sum()) for each in flat)
