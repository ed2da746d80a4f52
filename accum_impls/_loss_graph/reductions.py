"""A scalar loss as a weighted sum of terms, read off its graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _torch
from .._torch import Node
from .nodes import nodes_below

_UNCHANGED = (
    *("Alias", "Clone", "NanToNum", "ReshapeAlias", "Squeeze", "ToCopy"),
    *("UnsafeView", "Unsqueeze", "View"),
)
# These hand each of their inputs on, under the same number.
_WRAPPERS = (
    *("_DDPSink", "BackwardHookFunction", "RegisterPreBackwardFunction"),
    *("RegisterPostBackwardFunction", "PreBackwardFunctionForModule", "PostBackwardFunctionModule"),
)
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Mv", "Convolution", "Linear")
_LINEAR = ("Div", "Index", "MaskedFill", "Mean", "Mul", "Neg", "Slice", "Sum", "Where")
_SELECTIONS = ("Index", "IndexSelect", "MaskedSelect")


@dataclass(frozen=True)
class Term:
    """`node`'s value × the constants. It is a reduction, unless the term is not understood."""

    node: Node
    constants: tuple[float, ...] = ()
    divisors: tuple[float, ...] = field(default=(), compare=False)  # those that came as a division

    @property
    def kind(self) -> str:
        return kind_of(self.node)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of what a sum or a mean reduces."""
        return tuple(_torch.saved(self.node, "self_sym_sizes"))

    @property
    def is_compiled(self) -> bool:
        return self.kind.startswith("Compiled")

    @property
    def is_opaque(self) -> bool:
        """A fused kernel, or all of a compiled model."""
        return _torch.is_custom_function(self.node) and not hasattr(self.node, "summed_targets")


def kind_of(node: Node) -> str:
    """Such as "Mul" for a MulBackward0."""
    return node.name().rpartition("Backward")[0]


def is_wrapper(node: Node) -> bool:
    return kind_of(node) in _WRAPPERS


def terms_of(loss: Tensor, is_whole: Callable[[Node], bool] | None = None) -> list[Term]:
    """Leaves out those that are multiplied by 0. Reading a constant on a GPU waits for it."""
    return list(_terms(Term(loss.grad_fn), loss.output_nr, is_whole))


def terms_inside(term: Term) -> list[Term]:
    """Those of its node's first input, for a node that hands the gradient on."""
    node, output = term.node.next_functions[0]
    return list(_terms(Term(node, term.constants, term.divisors), output, None))


def target_count(node: Node) -> Tensor | int | None:
    """How many targets a cross-entropy has, or their class weights' sum."""
    if hasattr(node, "summed_targets"):
        return node.summed_targets
    if not kind_of(node).startswith("NllLoss"):
        return None
    targets, weights = _torch.saved(node, "target"), _torch.saved(node, "weight")
    is_target = targets != ignored_by(node)
    if weights is None:
        return is_target.sum()  # torch's own total is rounded to the loss's dtype
    return (weights.double()[targets * is_target] * is_target).sum()


def ignored_by(node: Node) -> int:
    index = _torch.saved(node, "ignore_index")
    return index - 2**64 if index >= 2**63 else index  # torch hands it over without its sign


def item_weights(term: Term) -> Iterator[Tensor]:
    """The masks and weights that a sum's items were multiplied by, the last one first."""
    node = term.node.next_functions[0][0]
    while node is not None and (kind := kind_of(node)) not in _PRODUCTS:
        inputs, weights = [following for following, _ in node.next_functions], None
        if hasattr(node, "summed_targets"):
            yield torch.as_tensor(node.summed_targets)
            return
        if kind.startswith("NllLoss"):
            is_target = _torch.saved(node, "target") != ignored_by(node)
            yield is_target
            if _torch.saved(node, "weight") is not None:
                yield (
                    _torch.saved(node, "weight")[_torch.saved(node, "target") * is_target]
                    * is_target
                )
            return
        if kind == "Mul" and inputs.count(None) == 1:
            weights = _torch.saved(node, "other" if inputs[1] is None else "self")
        elif kind == "MaskedFill":
            weights = ~_torch.saved(node, "mask")
        elif kind == "Where" and inputs.count(None) == 1:
            weights = (
                _torch.saved(node, "condition")
                if inputs[1] is None
                else ~_torch.saved(node, "condition")
            )
        if weights is not None and weights.ndim:
            yield weights.expand(_torch.outputs_of(node)[0].shape)
        node = next((each for each in inputs if each is not None), None)


def inner_factors(term: Term) -> Iterator[Tensor]:
    """The constants that all of a sum's items are proportional to, as n in (items / n).sum()."""
    node = term.node.next_functions[0][0]
    while node is not None and kind_of(node) in (*_UNCHANGED, *_LINEAR):
        inputs = [following for following, _ in node.next_functions]
        if sum(each is not None for each in inputs) != 1:
            return
        if kind_of(node) == "Mul":
            yield torch.as_tensor(_torch.saved(node, "other" if inputs[0] else "self"))
        elif kind_of(node) == "Div":
            if inputs[0] is None:
                return
            yield 1 / torch.as_tensor(_torch.saved(node, "other")).double()
        node = inputs[0] or inputs[1]


def summed_weights(term: Term) -> Iterator[float]:
    """The total of each of those, alone and together with the ones before it."""
    product = torch.ones(())
    for each in item_weights(term):
        weights = each.double().flatten()
        product = weights * product if product.shape == weights.shape else weights
        yield from (float(weights.sum()), float(product.sum()))


def is_of_a_selection(term: Term) -> bool:
    """Whether its items were picked out, as by `logits[mask]`."""
    node = term.node
    while node is not None and kind_of(node) not in (*_SELECTIONS, *_PRODUCTS):
        node = next((each for each, _ in node.next_functions if each is not None), None)
    return node is not None and kind_of(node) in _SELECTIONS


def depends_on_the_batch(node: Node, others: list[Node]) -> bool:
    """False for a penalty on the weights, which shares no work with the `others`."""
    own = [each for each in nodes_below([node]) if not hasattr(each, "variable")]
    for each in own:
        takes_data = any(following is None for following, _ in each.next_functions)
        if "Embedding" in kind_of(each) or (kind_of(each) in _PRODUCTS and takes_data):
            return True
    return not set(own).isdisjoint(nodes_below(others))


def _terms(term: Term, output: int, is_whole: Callable[[Node], bool] | None) -> Iterator[Term]:
    node = term.node
    if node is None:
        return
    kind, edges = kind_of(node), node.next_functions
    present = [edge for edge in edges if edge[0] is not None]

    def below(edge: tuple[Node, int], *constants: float) -> Iterator[Term]:
        if 0 not in constants:
            divisors = (*term.divisors, *(1 / each for each in constants if kind == "Div"))
            lower = Term(edge[0], (*term.constants, *constants), divisors)
            yield from _terms(lower, edge[1], is_whole)

    if is_whole and is_whole(node):
        yield term
    elif kind in _WRAPPERS:
        yield from below(edges[output])
    elif kind in _UNCHANGED or (kind in ("Sum", "Mean") and not term.sizes):
        yield from below(edges[0])
    elif kind == "Neg":
        yield from below(edges[0], -1)
    elif kind in ("Add", "Sub") or (kind == "Where" and len(present) == 1):
        for edge in present:  # signs and alphas are the same in every micro-batch
            yield from below(edge)
    elif kind in ("Mul", "Div") and len(present) == 1 and (edges[0][0] or kind == "Mul"):
        with _torch.without_dispatch_modes():  # a mode would be handed a number for a tensor
            constant = float(_torch.saved(node, "other" if edges[0][0] else "self"))
        inverse = 1 / constant if constant else torch.inf
        yield from below(present[0], constant if kind == "Mul" else inverse)
    elif kind in ("Mul", "Div") and (edge := _beside_a_learned_weight(kind, edges)):
        yield from below(edge)
    elif kind in ("Sum", "Mean") and stacks_scalars(stack := edges[0][0]):
        for edge in stack.next_functions:
            yield from below(edge, 1 / term.sizes[0] if kind == "Mean" else 1)
    else:
        yield term


def _beside_a_learned_weight(
    kind: str, edges: tuple[tuple[Node, int], ...]
) -> tuple[Node, int] | None:
    """The factor of a product that follows the batch, where the other one does not."""
    first, second = (edge[0] for edge in edges)
    if first is not None and not depends_on_the_batch(second, [first]):
        return edges[0]
    return edges[1] if kind == "Mul" and not depends_on_the_batch(first, [second]) else None


def stacks_scalars(node: Node) -> bool:
    return kind_of(node) == "Stack" and len(_torch.outputs_of(node)[0].shape) == 1
