"""One backward pass's graph: its leaves, the nodes that depend on the rows, and the model calls."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import _torch
from .._loss_graph.reductions import is_wrapper, kind_of
from .._torch import Node

CALL = "accum_impls.call"
ends_of_calls: set[type] = set()  # the kinds of node that have had one, as asking each is slow
_TAKE_DATA = ("mm", "Mm", "Mv", "Convolution", "Linear", "Norm", "Rnn", "Attention", "Loss")
_LOOK_UP = ("Embedding", "Index")
# These can hand a saved tensor back twice. An activation offloader gives it up the first time.
_REPEATABLE = ("torch.utils.checkpoint", "torch.autograd.graph", "accum_impls.")


@dataclass(eq=False)
class Call:
    """Of a module that no other module called."""

    module: int
    shapes: list[tuple[int, ...]]  # of the inputs that are data
    rows: int
    inputs: Tensor | None
    has_rows_first: bool  # for certain
    is_centred: Tensor | None = None  # whether the rows add up to 0, and not each by itself
    is_reached: bool = False


class Graph:
    def __init__(self, roots: list[Node]) -> None:
        self.order: list[Node] = []  # each after its inputs
        self.leaves: list[Node] = []
        self.calls: list[Call] = []
        self.of_rows: set[Node] = set()
        self.entries: set[Node] = set()  # where rows come in
        self.fused: set[Node] = (
            set()
        )  # the inputs of Functions, which may add to `.grad` themselves
        seen: set[Node] = {None}
        pending: list[tuple[Node, Any]] = [(root, None) for root in roots]
        while pending:
            node, inputs = pending.pop()
            if inputs is not None:
                self._add(node, inputs)
            elif node not in seen:
                seen.add(node)
                inputs = [each for each, _ in node.next_functions]
                pending.append((node, inputs))
                pending += [(each, None) for each in inputs[::-1] if each not in seen]

    def _add(self, node: Node, inputs: list[Node]) -> None:
        self.order.append(node)
        if not self.of_rows.isdisjoint(inputs):
            self.of_rows.add(node)
        elif not inputs and hasattr(node, "variable"):
            self.leaves.append(node)
            if not isinstance(node.variable, nn.Parameter) and node.variable.dim() > 1:
                self._enter(node)
        elif _takes_data(node, inputs):
            self._enter(node)
        if _torch.is_custom_function(node) and not is_wrapper(node):
            self.fused.update(inputs)
        call = node.metadata.get(CALL) if type(node) in ends_of_calls else None
        if call is not None and call not in self.calls:
            self.calls.append(call)

    def _enter(self, node: Node) -> None:
        self.of_rows.add(node)
        self.entries.add(node)

    @property
    def rows(self) -> int:
        return next((call.rows for call in self.calls if call.rows), 0)

    def can_be_read(self) -> bool:
        """Whether the tensors that the loss has saved are still there after a look at them."""
        pending, seen = self.order[-1:], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or kind_of(node).lower().endswith("mm"):
                continue
            seen.add(node)
            hooks = (each for each in _torch.unpack_hooks(node) if each is not None)
            if not all(str(getattr(e, "__module__", "")).startswith(_REPEATABLE) for e in hooks):
                return False
            pending += [each for each, _ in node.next_functions]
        return True


def shape_of(node: Node, output: int = 0) -> tuple[int, ...]:
    return tuple(_torch.outputs_of(node)[output].shape)


def _takes_data(node: Node, inputs: list[Node]) -> bool:
    kind, edges = kind_of(node), node.next_functions
    if kind.startswith(_LOOK_UP) or kind.startswith("Compiled"):
        return True
    if None not in inputs:
        # A loss's targets are no input of its node, and a checkpoint hides its own.
        return "Loss" in kind or "Entropy" in kind
    if _torch.is_custom_function(node) or any(each in kind for each in _TAKE_DATA):
        return True
    return any(len(shape_of(node)) > len(shape_of(*edge)) for edge in edges if edge[0] is not None)
