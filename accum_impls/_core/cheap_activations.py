"""Activations that are one product or one SiLU away from tensors that autograd keeps anyway.

A linear layer behind an RMSNorm or a gated MLP has such an input. Making those again in backward
spares a Llama two fifths of its activations.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from accum_impls import _torch
from accum_impls._torch import Node

_OPERATIONS = {"MulBackward0": (torch.mul, ("self", "other")), "SiluBackward0": (F.silu, ("self",))}
_REPLACED = "accum_impls makes it again"


def source_of(tensor: Tensor) -> Node | None:
    """The node from which `made_again` gives this tensor, which then need not be kept."""
    # On a GPU such operations weigh more beside the products. A checkpoint keeps nothing anyway.
    if not tensor.is_cpu or _torch.saved_tensors_hooks() is not None:
        return None
    if not _comes_out_the_same(tensor):
        return None
    node: Node = tensor.grad_fn
    for name in _OPERATIONS[node.name()][1]:
        if _torch.has_saved_hooks(node, name):
            continue
        if _comes_out_the_same(operand := _torch.saved(node, name)):
            _torch.replace_saved(node, name, partial(made_again, operand.grad_fn))
            node.metadata[_REPLACED, name] = True
    return node


def made_again(node: Node) -> Tensor:
    """Until the node's own backward has run, which comes after that of all who use its result."""
    operation, names = _OPERATIONS[node.name()]
    return operation(*(_torch.saved(node, name) for name in names))  # type: ignore[operator]


def _comes_out_the_same(tensor: Tensor) -> bool:
    """By its values, since a change through `.data` leaves no other sign."""
    node: Node = tensor.grad_fn
    if node is None or node.name() not in _OPERATIONS or type(tensor) is not Tensor:
        return False
    for name in _OPERATIONS[node.name()][1]:
        if _torch.has_saved_hooks(node, name) and (_REPLACED, name) not in node.metadata:
            return False  # a checkpoint's, which would run its whole block
    try:
        with torch.no_grad():
            return made_again(node).equal(tensor)
    except (RuntimeError, TypeError):  # an operand was changed since, or was never kept
        return False
