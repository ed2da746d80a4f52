"""Tests whether rows interact, by following two of a term's items down the graph."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .. import _torch
from .._loss_graph.reductions import ignored_by, is_wrapper, kind_of
from .._torch import Node
from .graph import Call, Graph, shape_of
from .reach import Marks, reached, signed

Edge = tuple[Node, int]
_STATISTICS = ("Mean", "Sum", "Var", "Std", "Softmax", "LogSoftmax", "LinalgVectorNorm", "Amax")


def coupling(graph: Graph, items: Edge, device: torch.device, gaps: set[str]) -> str | None:
    """The operation in which the first and the last item meet. "" if they never do.

    They must also reach several rows of an input, since two tokens of one row may well meet. One
    item alone, such as a function of the micro-batch's mean, has only to reach several rows.
    """
    size, call = math.prod(shape := shape_of(*items)), _call_of(graph, items)
    if call is None or size < (2 if shape else 1):
        return None
    rows = call.shapes[0][0]
    call = replace(call, has_rows_first=call.has_rows_first and 2 < rows <= size)
    found = _follow(graph, items, size - 1, call, device, gaps)
    is_by_row = len(shape) > 1 and shape[0] % rows == 0
    if not found and is_by_row and any(_pools_rows(each, rows) for each in graph.of_rows):
        # A statistic for each position joins only the items of one position.
        return _follow(graph, items, size - size // rows, call, device, gaps)
    return found


def _pools_rows(node: Node, rows: int) -> bool:
    if not (kind_of(node).startswith(_STATISTICS) and _torch.has_saved(node, "dim")):
        return False
    dims, shape = _torch.saved(node, "dim"), shape_of(*node.next_functions[0])
    axes = [dims] if isinstance(dims, int) else dims or [0]
    return len(shape) > 1 and shape[0] == rows and any(signed(e) % len(shape) == 0 for e in axes)


def _follow(
    graph: Graph, items: Edge, last: int, call: Call, device: torch.device, gaps: set[str]
) -> str:
    size, seeds = math.prod(shape := shape_of(*items)), []
    for place in (0, last):
        seeds.append(torch.zeros(size, dtype=torch.bool, device=device))
        seeds[-1][place] = True
    pending: dict[Node, list[Marks]] = {}
    _mark(pending, items, [each.view(shape) for each in seeds])
    # The operation above each node in which the two came together.
    met: dict[Node, str] = {} if shape else {items[0]: kind_of(items[0])}
    for node in reversed(graph.order):
        if (both := pending.pop(node, None)) is None:
            continue
        inputs = None if node in graph.entries else _inputs_reached(node, both)
        if inputs is None:
            if any(
                _shows_a_mix(node, first, other, call) for first, other in zip(*both, strict=True)
            ):
                return met.get(node) or "a layer"
            if node not in graph.entries or kind_of(node).startswith(("Compiled", "Checkpoint")):
                gaps.add(f"rows that interact below {kind_of(node) or node.name()}")
            continue
        if _torch.is_custom_function(node) and not is_wrapper(node):
            gaps.add(f"rows that interact inside {kind_of(node)}")
        for edge, *marks in zip(node.next_functions, *inputs, strict=False):
            if edge[0] in graph.of_rows:
                _mark(pending, edge, marks)
                if node in met or _overlap(*marks):
                    met.setdefault(edge[0], met.get(node) or kind_of(node))
    return ""


def scores_rows_against_rows(graph: Graph, entropy: Node) -> bool:
    """In-batch negatives, whose other side may have no gradient to follow."""
    node = entropy.next_functions[0][0]
    while node is not None and kind_of(node) not in ("Mm", "Bmm", "Addmm"):
        node = next((each for each, _ in node.next_functions if each in graph.of_rows), None)
    if node is None or any(
        e is not None and e not in graph.of_rows for e, _ in node.next_functions
    ):
        return False  # a layer with weights
    targets, classes = _torch.saved(entropy, "target"), shape_of(*entropy.next_functions[0])[-1]
    is_square = targets.dim() == 1 and len(targets) > 1 and classes % len(targets) == 0
    # A frozen head may get such labels by chance, but not in each micro-batch.
    return is_square and bool(
        (targets.diff() == targets[1] - targets[0]).all() & targets.diff()[0].gt(0)
    )


def note_padding(graph: Graph, entropy: Node) -> None:
    """Labels that are padded along the second axis show that the first one has the rows."""
    is_target = _torch.saved(entropy, "target") != ignored_by(entropy)
    for call in graph.calls:
        if call.shapes and len(call.shapes[0]) == 2 and is_target.numel() % call.rows == 0:
            by_row = is_target.reshape(call.rows, -1).int()
            along = [bool((by_row.diff(dim=axis) <= 0).all()) for axis in (0, 1)]
            call.has_rows_first |= along == [False, True] and by_row.shape[1] > 2


def _call_of(graph: Graph, items: Edge) -> Call | None:
    """Another call may encode something that all rows share, such as the classes' names."""
    calls = [each for each in graph.calls if each.shapes]
    size = math.prod(shape_of(*items))
    call = next(
        (each for each in calls if size % each.shapes[0][0] == 0), calls[0] if calls else None
    )
    if call is None or call.shapes[0][0] < 2:
        return None
    is_one_row_with_time_first = len(first := call.shapes[0]) in (2, 3) and first[1] == 1
    return None if is_one_row_with_time_first else call


def _mark(pending: dict[Node, list[Marks]], edge: Edge, marks: list[Tensor | None]) -> None:
    if all(each is None for each in marks):
        return
    node, output = edge
    both = pending.setdefault(node, [[None] * len(_torch.outputs_of(node)) for _ in marks])
    for own, mark in zip(both, marks, strict=True):
        if mark is not None:
            earlier = own[output]
            own[output] = mark if earlier is None else earlier | mark


def _inputs_reached(node: Node, both: list[Marks]) -> list[Marks] | None:
    try:
        found = [
            reached(node, own)
            if any(e is not None for e in own)
            else [None] * len(node.next_functions)
            for own in both
        ]
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError):  # an unknown layout
        return None
    return None if None in found else found  # type: ignore[return-value]


def _overlap(first: Tensor | None, last: Tensor | None) -> bool:
    return first is not None and last is not None and bool((first & last).any())


def _shows_a_mix(node: Node, first: Tensor | None, last: Tensor | None, call: Call) -> bool:
    if first is None or last is None or first.dim() < 2:
        return False
    rows, shape = call.shapes[0][0], tuple(first.shape)
    if "Embedding" in kind_of(node):
        has_rows = any(_is_embedded(node, each, shape) for each in call.shapes)
    else:
        has_rows = any(shape[0] == math.prod(e[:end]) for e in call.shapes for end in (1, 2, -1))
    if not has_rows or shape[0] % rows:
        return False
    spans = [int(each.reshape(rows, -1).any(1).sum()) for each in (first, last)]
    if _overlap(first, last):
        return max(spans) > 1
    # Without an overlap, the first axis may be time.
    is_of_rows = call.has_rows_first and len(shape) > 2 and shape[0] == rows != shape[1]
    return is_of_rows and max(spans) == rows


def _is_embedded(node: Node, ids: tuple[int, ...], embedded: tuple[int, ...]) -> bool:
    """All rows share the embeddings of positions, and those of the distances between them."""
    if len(embedded) == 2:
        return math.prod(ids) == embedded[0]
    if len(ids) != len(embedded) - 1 or ids[0] != embedded[0]:
        return False
    if embedded[0] != embedded[1]:
        return True
    if not _torch.has_saved(node, "indices") or any(_torch.unpack_hooks(node)):
        return False
    indices = _torch.saved(node, "indices")  # distances are the same along each diagonal
    return not torch.equal(indices[1:, 1:], indices[:-1, :-1])
