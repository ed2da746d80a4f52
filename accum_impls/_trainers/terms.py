"""Splits a loss into terms over its batch and penalties on the weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from accum_impls import _torch
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls._loss_graph.reductions import (
    Term,
    depends_on_the_batch,
    ignored_by,
    kind_of,
    target_count,
    terms_inside,
    terms_of,
)
from accum_impls._torch import Node

_MEAN = 1  # torch's number for that reduction
_NEAR_THE_LOSS = 12  # nodes


def split_loss(loss: Tensor, was_divided_by_one: bool) -> tuple[list[Term], list[Term]]:
    """A framework's own ÷ 1 is left out, since it says nothing of the loss."""
    found = terms_of(loss) if loss.requires_grad and loss.numel() == 1 else []
    if was_divided_by_one and all(each.constants[:1] == (1,) for each in found):
        found = [replace(e, constants=e.constants[1:], divisors=e.divisors[1:]) for e in found]
    found = [replace(e, divisors=tuple(round(n, 9) for n in e.divisors)) for e in found]
    terms = [each for term in found for each in _unwrapped(term)]
    own = [each for each in terms if len(terms) == 1 or _follows_the_batch(each)] or terms
    return own, [each for each in terms if each not in own]


def is_a_reduction(term: Term) -> bool:
    is_fused = _torch.has_saved(term.node, "reduction") or hasattr(term.node, "summed_targets")
    return is_fused or term.kind in ("Mean", "Sum")


def is_a_mean(term: Term) -> bool:
    if term.kind in ("Mean", "Sum"):
        return term.kind == "Mean"
    return _torch.saved(term.node, "reduction") == _MEAN


def shape_of_items(term: Term) -> tuple[int, ...]:
    below, output = next(edge for edge in term.node.next_functions if edge[0] is not None)
    return tuple(_torch.outputs_of(below)[output].shape)


def nodes_near(term: Term) -> Iterator[Node]:
    def below(node: Node) -> Iterator[Node]:
        while node := next((each for each, _ in node.next_functions if each is not None), None):
            yield node

    return islice(below(term.node), _NEAR_THE_LOSS)


def widths_of(term: Term) -> list[int]:
    """A sum over a vocabulary or over features may be divided by their number too."""
    shapes = (each.shape for node in nodes_near(term) for each in _torch.outputs_of(node))
    return sorted({n for shape in shapes for n in shape[-1:]} - {0, 1})


def reduces_the_first_axis(node: Node) -> bool:
    if kind_of(node) not in ("Mean", "Sum") or not _torch.has_saved(node, "dim"):
        return False
    return 0 in (_torch.saved(node, "dim") or (0,))


def whole_factors(loss: Tensor, term: Term) -> list[float]:
    """The integers that a lone term is multiplied by. A size is one, and a weight seldom is."""
    found, node = [], loss.grad_fn
    while node is not None and node is not term.node:
        inputs = [each for each, _ in node.next_functions]
        if kind_of(node) == "Mul" and inputs.count(None) == 1:
            factor = torch.as_tensor(_torch.saved(node, "other" if inputs[0] else "self"))
            found += [] if factor.is_floating_point() or factor.numel() > 1 else [float(factor)]
        node = next(filter(None, inputs), None)
    return found


def value_in(loss: Tensor, term: Term) -> float | None:
    """What the term adds to the loss. The graph keeps enough only for a cross-entropy."""
    if term.kind != "NllLoss":
        return None
    given = [_torch.saved(term.node, name) for name in ("self", "target", "weight")]
    reduction = "mean" if is_a_mean(term) else "sum"
    with torch.no_grad():
        value = F.nll_loss(*given, ignore_index=ignored_by(term.node), reduction=reduction)  # type: ignore[misc]
    (slope,) = torch.autograd.grad(loss, [GradientEdge(term.node, 0)], retain_graph=True)
    return float(value * slope)


def _unwrapped(term: Term) -> Iterator[Term]:
    """`1 - mean`, and `x.mean(0).sum()`, are means too."""
    if term.kind == "Rsub":
        for each in terms_inside(term):
            yield from _unwrapped(each)
    elif term.kind in ("Mean", "Sum") and reduces_the_first_axis(inner := next(nodes_near(term))):
        size = math.prod(shape_of_items(term))
        factor = (size if kind_of(inner) == "Mean" else 1) / (size if is_a_mean(term) else 1)
        yield replace(term, node=inner, constants=term.constants + (factor,) * (factor != 1))
    else:
        yield term


def _follows_the_batch(term: Term) -> bool:
    if target_count(term.node) is not None or depends_on_the_batch(term.node, []):
        return True
    return any(map(_torch.is_custom_function, nodes_below([term.node])))
