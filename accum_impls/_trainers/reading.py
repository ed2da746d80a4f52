"""Reads off a micro-batch's graph what each term of its loss was divided by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import mul

import torch
from torch import Tensor

from accum_impls import _torch
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls._loss_graph.reductions import (
    Term,
    depends_on_the_batch,
    ignored_by,
    inner_factors,
    kind_of,
    summed_weights,
    target_count,
)
from accum_impls._torch import Node
from accum_impls._trainers.records import Mean, Record, TermRecord, coefficient_beside, same
from accum_impls._trainers.statistics import class_weights_of, has_normalized_weights

_MEAN = 1  # torch's number for that reduction
_NEAR_THE_LOSS = 12  # nodes
GIVE_A_COUNT = "If it is a mean, pass make_exact a count= that gives its denominator for a batch."


@dataclass(frozen=True)
class StatedCount:
    """The count of the whole window that a framework hands to the loss, and may have got wrong."""

    total: float
    share: float  # of this micro-batch, if all had the same
    ranks: int  # that the total is over
    label_counts: dict[str, float]  # the ways to count this micro-batch's labels


def batch_terms(terms: list[Term]) -> list[Term]:
    """Without the penalties on the weights, which are the same in every micro-batch."""
    if len(terms) == 1:
        return terms
    return [each for each in terms if _follows_the_batch(each)] or terms


def lone_count(terms: list[Term]) -> Tensor | int | None:
    """Of torch's plain mean cross-entropy, which can be read without waiting for a GPU."""
    if len(terms) != 1 or terms[0].constants or not terms[0].kind.startswith("NllLoss"):
        return None
    node = terms[0].node
    is_plain = _is_a_mean(terms[0]) and _torch.saved(node, "weight") is None
    return target_count(node) if is_plain else None


def mean_over(count: float) -> TermRecord:
    factors = [1 / count if count else math.inf]
    return TermRecord(factors, {}, {"given": Mean(count, 1.0)}, is_empty=not count)


def read(terms: list[Term], rows: int | None, stated: StatedCount | None) -> Record:
    if rows and _is_a_loop_over(rows, terms):
        return Record([mean_over(rows)])
    if obstacle := next(filter(None, (_obstacle(each, terms, rows) for each in terms)), None):
        return Record([], obstacle=obstacle)
    records = [TermRecord(_factors(each), _counts(each, rows)) for each in terms]
    if _are_chunks(terms, records, stated):
        total = {"targets": sum(each.counts["targets"] for each in records)}
        terms, records = terms[:1], [TermRecord(records[0].factors, total)]
    # Label smoothing divides its second term by the count of the first.
    shared = next(({"shared": each.counts["targets"]} for each in records if _is_ce(each)), {})
    for term, record in zip(terms, records, strict=True):
        record.counts |= shared
        record.class_weights = class_weights_of(term)
        record.has_normalized_weights = has_normalized_weights(term)
        record.means = dict(_stated_means(term, record, stated)) | dict(_own_means(term, record))
        has_no_targets = _is_ce(record) and not record.counts["targets"]
        only_fits_none = bool(record.means) and not any(m.count for m in record.means.values())
        record.is_empty = has_no_targets or only_fits_none or not 0 < record.weight < math.inf
    return Record(records)


def outermost_constant(terms: list[Term], count: Tensor | float | None) -> float | None:
    """None if it only makes a mean: of the terms, or over the `count` that the user gave."""
    if len({each.constants[:1] for each in terms}) != 1 or not terms[0].constants:
        return None
    first, *others = terms[0].constants
    if len(terms) > 1 and same(sum(math.prod(each.constants) for each in terms), 1):
        return None
    is_the_count = count and same(first, 1 / float(count)) and first not in others
    return None if is_the_count else first


def ends_in_a_division(loss: Tensor) -> bool:
    node: Node = loss.grad_fn
    if node is None or kind_of(node) != "Div" or any(n for n, _ in node.next_functions[1:]):
        return False
    return _torch.saved(node, "other") != 1 or kind_of(node.next_functions[0][0]) == "Div"


def shape_of_items(term: Term) -> tuple[int, ...]:
    below, output = term.node.next_functions[0]
    if below is None:
        below, output = next(edge for edge in term.node.next_functions if edge[0] is not None)
    return tuple(_torch.outputs_of(below)[output].shape)


def is_a_reduction(term: Term) -> bool:
    is_fused = _torch.has_saved(term.node, "reduction") or hasattr(term.node, "summed_targets")
    return is_fused or term.kind in ("Mean", "Sum")


def _follows_the_batch(term: Term) -> bool:
    if target_count(term.node) is not None or depends_on_the_batch(term.node, []):
        return True
    return any(map(_torch.is_custom_function, nodes_below([term.node])))


def _obstacle(term: Term, terms: list[Term], rows: int | None) -> str | None:
    if term.is_compiled:
        return f"The loss is computed by compiled code, which hides its count. {GIVE_A_COUNT}"
    if term.is_opaque:
        return f"The loss comes from the kernel {term.kind}, which hides its count. {GIVE_A_COUNT}"
    if not is_a_reduction(term):
        return (
            f"The loss applies {term.kind or 'a function'} to a number from the whole micro-batch, "
            "so the micro-batches' losses do not add up to the full batch's."
        )
    if rows and rows > 1 and _has_one_for_each(rows, terms) and shape_of_items(term)[0] % rows:
        return f"The loss's {rows} terms may be its {rows} rows or as many tasks. {GIVE_A_COUNT}"
    return None


def _has_one_for_each(rows: int, terms: list[Term]) -> bool:
    return len(terms) == rows and all(
        any(same(constant, 1 / rows) for constant in each.constants) for each in terms
    )


def _is_a_loop_over(rows: int, terms: list[Term]) -> bool:
    """As `sum(loss(x[i]) for i in range(rows)) / rows`, which is one mean and not several terms."""
    return _has_one_for_each(rows, terms) and all(
        any(
            kind_of(node) in ("Select", "Unbind") and _torch.saved(node, "dim") == 0
            for node in _near(each)
        )
        for each in terms
    )


def _near(term: Term) -> Iterator[Node]:
    def below(node: Node) -> Iterator[Node]:
        while node := next((each for each, _ in node.next_functions if each is not None), None):
            yield node

    return islice(below(term.node), _NEAR_THE_LOSS)


def _is_a_mean(term: Term) -> bool:
    if term.kind in ("Mean", "Sum"):
        return term.kind == "Mean"
    return _torch.saved(term.node, "reduction") == _MEAN


def _is_ce(record: TermRecord) -> bool:
    return "targets" in record.counts


def _factors(term: Term) -> list[float]:
    factors = list(term.constants)
    if term.kind in ("Mean", "Sum"):
        factors += [float(each) for each in inner_factors(term) if not each.dim()]
    if _is_a_mean(term):
        count = target_count(term.node)
        divisor = math.prod(shape_of_items(term)) if count is None else float(count)
        factors.append(1 / divisor if divisor else math.inf)
    return factors


def _counts(term: Term, rows: int | None) -> dict[str, float]:
    counts: dict[str, float] = {}
    if (targets := target_count(term.node)) is not None:
        counts["targets"] = float(targets)
        if term.kind.startswith("NllLoss"):
            is_target = _torch.saved(term.node, "target") != ignored_by(term.node)
            counts |= {"unweighted": float(is_target.sum()), "items": is_target.numel()}
    else:
        sizes = list(accumulate(shape_of_items(term), mul))
        items = {"items": sizes[-1] if sizes else 1}
        masks = {f"mask {place}": total for place, total in enumerate(summed_weights(term))}
        counts = items | masks if _is_a_mean(term) else masks | items
        counts |= {f"axis {place}": size for place, size in enumerate(sizes)}
    return counts | ({"rows": rows} if rows else {})


def _are_chunks(terms: list[Term], records: list[TermRecord], stated: StatedCount | None) -> bool:
    """Summed cross-entropies that are divided by their joint count."""
    first = records[0] if len(records) > 1 else None
    if first is None or any(map(_is_a_mean, terms)):
        return False
    if not all(_is_ce(each) and each.factors == first.factors for each in records):
        return False
    total = sum(each.counts["targets"] for each in records)
    if stated is not None and total in stated.label_counts.values():
        return True
    return not total or coefficient_beside(first.factors, 1 / total) is not None


def _own_means(term: Term, record: TermRecord) -> Iterator[tuple[str, Mean]]:
    widths = _widths(term)
    for name, count in record.counts.items():
        if not count:
            yield name, Mean(0, None)
        elif count > 0 and (found := _beside(record.factors, count, widths)) is not None:
            yield name, Mean(count, found)


def _widths(term: Term) -> set[int]:
    """A sum over a vocabulary or over features may be divided by their number too."""
    return {n for node in _near(term) for each in _torch.outputs_of(node) for n in each.shape[-1:]}


def _beside(factors: list[float], count: float, widths: set[int]) -> float | None:
    rounded = (float(torch.tensor(count, dtype=each)) for each in (torch.bfloat16, torch.float16))
    for divisor in (count, *rounded):
        if (found := coefficient_beside(factors, 1 / divisor)) is not None:
            return found
    for width in sorted(widths - {0, 1}):
        if any(same(abs(each), 1 / (count * width)) for each in factors):
            return abs(math.prod(factors)) * count
    return None


def _stated_means(
    term: Term, record: TermRecord, stated: StatedCount | None
) -> Iterator[tuple[str, Mean]]:
    """The term's own count takes the place of the stated one where both count the labels."""
    if stated is None or not stated.total:
        return
    found = coefficient_beside(record.factors, stated.ranks / stated.total)
    if (found := found or _beside(record.factors, stated.total, _widths(term))) is None:
        return
    own = [record.counts.get(name) for name in ("unweighted", "targets", "mask 0", "mask 1")]
    for name, count in stated.label_counts.items():
        if count in own:
            yield name, Mean(count, found)
    yield "stated", Mean(stated.share, found)
