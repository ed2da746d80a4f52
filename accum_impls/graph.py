"""Questions about the autograd graph."""

from torch import Tensor


def leaves_of(output: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `output` would reach."""
    leaves = []
    seen = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        pending.extend(following for following, _ in node.next_functions)
    return leaves
