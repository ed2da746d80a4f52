"""What a model's own loss was divided by, and whether it adds up over micro-batches at all."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import mul

import torch
from torch import Tensor

from accum_impls import _torch
from accum_impls._loss_graph.reductions import (
    Term,
    depends_on_the_batch,
    is_of_a_selection,
    summed_weights,
    target_count,
)

_MEAN = 1  # torch's number for that reduction
_SEVERAL_COUNTS = "whose terms are not all means over the same targets"
_UNKNOWN_KERNEL = (
    "from a kernel that a trial did not show to be a mean over the targets (if it is a mean, give "
    "its denominator as count=)"
)


@dataclass(frozen=True)
class Denominator:
    """The loss is Σ coefficient × a sum over rows ÷ `count`, unless there is an `obstacle`."""

    count: Tensor | float | None
    coefficients: tuple[float, ...] = ()
    obstacle: str | None = None
    # One row without targets, divided by 1, may be a guarded count or the number of rows.
    may_be_rows: bool = False


@dataclass(frozen=True)
class Sizes:
    """Numbers that are known to add up over rows."""

    rows: int
    width: int
    counts: list[Tensor]  # the ways to count the labels
    of_opaque_terms: Tensor | None

    def known(self) -> Iterator[float]:
        yield from map(float, self.counts)
        yield from (self.rows * self.width, self.rows * (self.width - 1), self.rows)


def denominator_of(terms: list[Term], sizes: Sizes) -> Denominator:
    entropies = [term for term in terms if term.is_opaque or _is_cross_entropy(term)]
    others = [term for term in terms if term not in entropies]
    anchors = [term.node for term in entropies]
    by_batch = entropies + [term for term in others if depends_on_the_batch(term.node, anchors)]
    if not by_batch:
        return Denominator(None)
    if len(entropies) > 1:  # of a loss in chunks, whose first may have no targets
        by_batch.sort(key=lambda term: not target_count(term.node))
    first = next(_readings(by_batch[0], sizes, None), None)
    if first is None and by_batch[0].is_opaque:
        return Denominator(None, obstacle=_UNKNOWN_KERNEL)
    if first is None:
        return Denominator(None, obstacle="that is no mean over its targets or rows")
    count, coefficients = first[0], [first[1]]
    for term in by_batch[1:]:
        found = (c for own, c in _readings(term, sizes, count) if _same(own, count))
        if (coefficient := next(found, None)) is None:
            return Denominator(count, obstacle=_SEVERAL_COUNTS)
        coefficients.append(coefficient)
    coefficients += [math.prod(term.constants) for term in terms if term not in by_batch]
    is_a_sum = not by_batch[0].is_opaque and 1 in by_batch[0].constants
    may_be_rows = sizes.rows == 1 and is_a_sum and count == 0
    return Denominator(count, tuple(sorted(set(coefficients))), may_be_rows=bool(may_be_rows))


def is_a_lone_cross_entropy(terms: list[Term]) -> bool:
    """Torch's mean or the chunked head, with no weights that could come from the batch."""
    if len(terms) != 1 or not _is_cross_entropy(term := terms[0]):
        return False
    if hasattr(term.node, "summed_targets"):
        return len(term.constants) == 1 and getattr(term.node, "is_mean", False)
    return (
        not term.constants
        and _torch.saved(term.node, "weight") is None
        and _torch.saved(term.node, "reduction") == _MEAN
    )


def guard_against_no_targets(terms: list[Term]) -> None:
    """A sum that was divided by 0 would send NaN back, even for a weight of 0."""
    for term in terms:
        if not all(map(math.isfinite, term.constants)):
            term.node.register_prehook(lambda grads: tuple(map(torch.zeros_like, grads)))
        elif term.kind.startswith("NllLoss") and _torch.saved(term.node, "weight") is not None:
            is_empty = target_count(term.node) == 0  # the targets' class weights can all be 0
            term.node.register_hook(lambda grads, _, e=is_empty: (grads[0].masked_fill(e, 0),))


def _is_cross_entropy(term: Term) -> bool:
    return hasattr(term.node, "summed_targets") or term.kind.startswith("NllLoss")


def _readings(
    term: Term, sizes: Sizes, wanted: Tensor | float | None
) -> Iterator[tuple[Tensor | float, float]]:
    """Each count that the term can be a mean over, with the coefficient that is then left."""
    coefficient, first = math.prod(term.constants), [] if wanted is None else [float(wanted)]
    if term.is_opaque:
        if sizes.of_opaque_terms is not None:
            if term.constants:  # it may be a sum, which is divided outside the kernel
                yield from _divisors(term, [float(sizes.of_opaque_terms)])
            yield sizes.of_opaque_terms, coefficient
    elif _is_cross_entropy(term):
        count = target_count(term.node)
        assert count is not None
        if _torch.saved(term.node, "reduction") == _MEAN:
            yield count, coefficient
        else:
            yield from _divisors(term, chain(first, [float(count)], sizes.known()))
    elif term.kind in ("Mean", "Sum"):
        # A mean over tokens and features is one over tokens, but one over experts is neither.
        known, leading = list(sizes.known()), list(accumulate(term.sizes, mul))
        is_selected = is_of_a_selection(term)
        if term.kind == "Mean":
            items = leading[:1] if is_selected else [n for n in leading[::-1] if n in known]
            yield from ((each, coefficient) for each in items)
        elif is_selected or leading[0] % sizes.rows == 0 or leading[0] in known:
            selected = leading[:1] if is_selected else ()
            yield from _divisors(term, chain(first, summed_weights(term), selected, known))


def _divisors(term: Term, counts: Iterable[float]) -> Iterator[tuple[float, float]]:
    for count in counts:
        for place, constant in enumerate(term.constants):
            # With no targets a guard such as clamp(min=1) divides by something else.
            if _same(1 / constant, count) or (count == 0 and constant >= 1):
                yield count, math.prod(term.constants[:place] + term.constants[place + 1 :])


def _same(first: Tensor | float, second: Tensor | float) -> bool:
    return math.isclose(float(first), float(second), rel_tol=1e-5)
