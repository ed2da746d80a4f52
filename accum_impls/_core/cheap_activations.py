"""Activations that are one product or one SiLU away from tensors that autograd keeps anyway.

A linear layer behind an RMSNorm or a gated MLP has such an input. Making those again in backward
spares a Llama two fifths of its activations, for about 2% more arithmetic.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from accum_impls import _torch
from accum_impls._torch import Node

_OPERATIONS = {"MulBackward0": (torch.mul, ("self", "other")), "SiluBackward0": (F.silu, ("self",))}
_IS_THINNED = "accum_impls: its operands are made again"


def source_of(tensor: Tensor) -> Node | None:
    """The node from which `made_again` gives this tensor, which then need not be kept."""
    # On a GPU such operations weigh more beside the products. A checkpoint keeps nothing anyway.
    if not tensor.is_cpu or _torch.saved_tensors_hooks() is not None:
        return None
    node: Node = tensor.grad_fn
    if node is None or _torch.version_of(tensor):
        return None
    if node.name() in _OPERATIONS and node.metadata.get(_IS_THINNED):
        return node
    if (operands := _operands_of(tensor)) is None:
        return None
    node.metadata[_IS_THINNED] = True
    for name, operand in operands.items():
        if _operands_of(operand) is not None:
            _torch.replace_saved(node, name, partial(made_again, operand.grad_fn))
    return node


def made_again(node: Node) -> Tensor:
    """Until the node's own backward has run, which comes after that of all who use its result."""
    operation, names = _OPERATIONS[node.name()]
    return operation(*(_torch.saved(node, name) for name in names))  # type: ignore[operator]


def _operands_of(tensor: Tensor) -> dict[str, Tensor] | None:
    node = tensor.grad_fn
    if node is None or node.name() not in _OPERATIONS or _torch.version_of(tensor):
        return None
    names = _OPERATIONS[node.name()][1]
    if type(tensor) is not Tensor or any(_torch.has_saved_hooks(node, name) for name in names):
        return None
    try:
        operands = {name: _torch.saved(node, name) for name in names}
    except RuntimeError:  # one was changed or freed, which autograd will say itself
        return None
    return None if any(each is None for each in operands.values()) else operands
