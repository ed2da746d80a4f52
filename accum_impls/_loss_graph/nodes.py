"""Questions about the autograd graph."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .. import _torch
from .._torch import Node


def nodes_below(roots: Iterable[Node]) -> Iterator[Node]:
    """Each once, the roots included."""
    seen = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        pending.extend(following for following, _ in node.next_functions)


def leaves_of(output: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `output` would reach."""
    return [node.variable for node in nodes_below([output.grad_fn]) if hasattr(node, "variable")]


def dtypes_below(roots: Iterable[Node]) -> set[torch.dtype]:
    """Those in which the gradient flows, whoever turned autocast on."""
    return {each.dtype for node in nodes_below(roots) for each in _torch.outputs_of(node)}
