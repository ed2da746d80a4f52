"""Signs that a value without a gradient was computed from all the rows of a micro-batch.

The graph does not hold such a value's history. Any one sign can be chance, so it counts only if
the other micro-batches show it too.
"""

import math

import torch
from torch import Tensor

from .. import _torch
from .._loss_graph.reductions import Term, kind_of
from .._torch import Node
from .gradients import sample
from .graph import Graph, shape_of
from .interaction import Edge
from .reach import reached
from .records import Signs

_MOST_PARTNERS = 64  # for each row, as when all ranks' rows are gathered
_MOST_CLASSES, _SAMPLED = 256, 1024
_SELECTIONS = ("Index", "IndexSelect", "MaskedSelect", "Gather")


def signs_in(term: Term, items: Edge | None, graph: Graph) -> Signs:
    """Those in the operations between the model's last layer and the term."""
    found: Signs = {}
    if graph.rows < 2 or items is None:
        return found
    if any(call.is_centred for call in graph.calls):
        found["centred"] = 0.0
    if (choice := _choice(items[0], graph.rows)) is not None:
        found["choice"] = choice
    node = term.node
    while node is not None:
        if kind_of(node).lower().endswith("mm") or kind_of(node) == "Convolution":
            if (partners := _partners(node, graph)) is not None:
                found["partners"] = partners
            break
        if _spreads_rows_over_rows(node, graph):
            found["broadcast"] = 0.0
        node = next((each for each, _ in node.next_functions if each in graph.of_rows), None)
    return found


def is_standardized(values: Tensor) -> bool:
    """To a mean of 0, or of 1, which no draw of rows gives by chance."""
    if not values.is_floating_point() or values.numel() < 3 or values.element_size() < 4:
        return False
    spread, mean = map(float, torch.std_mean(values.detach().double()))
    return spread > 0 and min(abs(mean), abs(mean - 1)) < 1e-6 * spread


def signs_of_weights(weights: Tensor, rows: int) -> Signs:
    if not weights.is_floating_point() or rows < 2 or not weights.dim() or len(weights) % rows:
        return {}
    own = weights.detach()[(..., *(slice(None if each else 1) for each in weights.stride()[1:]))]
    by_row = own.reshape(rows, -1)
    if by_row.shape[1] > 1 and (_is_one_for_each_row(by_row) or _has_many_values(by_row)):
        return {}  # the first is a mask, perhaps ÷ its row's length
    values, counts = by_row[by_row != 0].double().unique(return_counts=True)
    is_over_the_largest = len(values) == rows > 2 and values[-1] == 1
    if is_over_the_largest or _balance_classes(values, counts):
        return {"relative": float(values.square().sum())}
    return {}


def _balance_classes(values: Tensor, counts: Tensor) -> bool:
    """Whether each class has the same total. Classes of one size share a value."""
    if not 1 < len(values) <= _MOST_CLASSES or values[0] < 0:
        return False
    sizes = (values * counts).min() / values
    both = torch.cat([sizes, counts / sizes])
    return bool(sizes.max() > 1.5) and torch.allclose(both, both.round(), rtol=1e-5)


def _has_many_values(weights: Tensor) -> bool:
    """A sample tells, where sorting them all would take long."""
    return len(sample(weights, _SAMPLED).unique()) > _MOST_CLASSES


def _is_one_for_each_row(by_row: Tensor) -> bool:
    return bool(((by_row == 0) | (by_row == by_row.amax(1, keepdim=True))).all())


def _choice(node: Node, rows: int) -> float | None:
    """A checksum of the items that were picked, if some rows have more of them than others."""
    if kind_of(node) not in _SELECTIONS or len(shape_of(node)) != 1:
        return None
    if math.prod(shape_of(*node.next_functions[0])) % rows or any(_torch.unpack_hooks(node)):
        return None
    output = _torch.outputs_of(node)[0]
    marks = reached(node, [torch.ones(output.shape, dtype=torch.bool, device=output.device)])
    if marks is None or marks[0] is None:
        return None
    counts = marks[0].reshape(rows, -1).sum(1)
    if counts.min() == counts.max():
        return None
    return float(marks[0].flatten().nonzero().double().sqrt().sum())


def _partners(node: Node, graph: Graph) -> float | None:
    """A checksum of what the rows are multiplied with, if that has as many rows as they have."""
    if kind_of(node) != "Mm":
        return None
    (first, _), (second, _) = node.next_functions
    height, width = shape_of(node)
    if height != graph.rows or width % height or width > _MOST_PARTNERS * height:
        return None
    if {first, second} - graph.of_rows != {None} or not _torch.has_its_saved_tensors(node):
        return None
    partners = _torch.saved(node, "self" if first is None else "mat2")
    return float(sample(partners, _SAMPLED).double().abs().sum())  # it may be a large frozen head


def _spreads_rows_over_rows(node: Node, graph: Graph) -> bool:
    """As a prediction of shape (n, 1) and a target of shape (n,) do."""
    if kind_of(node) not in ("Add", "Sub", "Mul", "Div", "Expand"):
        return False
    inputs, rows = [edge for edge in node.next_functions if edge[0] is not None], graph.rows
    is_square = shape_of(node) == (rows, rows)
    return is_square and len(inputs) == 1 and math.prod(shape_of(*inputs[0])) == rows
