"""Terms that a script keeps in a vector before it adds them up, as in `losses[0] = box`."""

from typing import NamedTuple, cast

from torch import Tensor

from .. import _torch
from .._loss_graph.reductions import Term, kind_of, stacks_scalars, terms_of
from .._torch import Node
from .graph import shape_of

_PARTS = ("AsStrided", "Select", "Slice")  # of the vector, which an update in place reads


class _Scalar(NamedTuple):
    """All that `terms_of` needs of a tensor."""

    grad_fn: Node
    output_nr: int


def terms_in_a_vector(term: Term) -> list[Term] | None:
    """None unless the term is the sum or the mean of such a vector."""
    if term.kind not in ("Sum", "Mean") or len(term.sizes) != 1:
        return None
    (size,), node = term.sizes, term.node.next_functions[0][0]
    steps: list[tuple[Node, int]] = []
    while kind_of(node) in ("Mul", "Div") and _has_a_constant(node):
        steps.append((node, side := int(node.next_functions[0][0] is None)))
        node = node.next_functions[side][0]
    scalars = list(node.next_functions) if stacks_scalars(node) else _assigned(node)
    if not scalars or shape_of(node) != (size,):
        return None
    factors = [
        (_torch.saved(each, "self" if side else "other"), kind_of(each) == "Div")
        for each, side in steps
    ]
    if not stacks_scalars(node) and any(getattr(each, "ndim", 0) for each, _ in factors):
        return None  # the graph does not say where each was put
    found = []
    for place, scalar in enumerate(scalars):
        constants = [*term.constants, *[1 / size] * (term.kind == "Mean")]
        divisors = list(term.divisors)
        for each, divides in factors:
            number = float(each.expand(size)[place] if getattr(each, "ndim", 0) else each)
            constants.append(1 / number if divides else number)
            divisors += [number] * divides
        if scalar[0] is not None and 0 not in constants:
            found += [
                Term(e.node, (*constants, *e.constants), (*divisors, *e.divisors))
                for e in terms_of(cast(Tensor, _Scalar(*scalar)))
            ]
    return found


def is_assigned_to(node: Node) -> bool:
    return node is not None and node.name().endswith("CopySlices")


def _has_a_constant(node: Node) -> bool:
    first, second = (each for each, _ in node.next_functions)
    return second is None or (first is None and kind_of(node) == "Mul")


def _assigned(vector: Node) -> list[tuple[Node, int]] | None:
    """The scalars that were written into it. None if anything else was."""
    found, pending, seen = [], [(vector, 0)], set[Node]()
    while pending:
        node, output = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        is_a_part = kind_of(node) in _PARTS and is_assigned_to(node.next_functions[0][0])
        if is_assigned_to(node) or is_a_part:
            pending += node.next_functions
        elif shape_of(node, output) or kind_of(node) in _PARTS:
            return None
        else:
            found.append((node, output))
    return found
