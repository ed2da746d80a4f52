"""Reads off a micro-batch's graph what each term of its loss was divided by."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from accum_impls import _torch
from accum_impls._loss_graph.reductions import (
    Term,
    ignored_by,
    inner_factors,
    item_weights,
    kind_of,
    summed_weights,
    target_count,
)
from accum_impls._trainers import statistics
from accum_impls._trainers.records import (
    GIVE_A_COUNT,
    Mean,
    Record,
    TermRecord,
    others_than,
    same,
)
from accum_impls._trainers.terms import (
    is_a_mean,
    is_a_reduction,
    nodes_near,
    shape_of_items,
    widths_of,
)


@dataclass(frozen=True)
class StatedCount:
    """The count that a framework hands to the loss, and may have got wrong."""

    count: float
    value: float  # what the loss got, which may be marked
    ranks: int  # a loss that expects the count of all ranks multiplies by them
    label_counts: tuple[float, ...]  # the ways to count this micro-batch's labels


def lone_count(terms: list[Term]) -> Tensor | int | None:
    """Of torch's plain mean cross-entropy, which can be read without waiting for a GPU."""
    if len(terms) != 1 or terms[0].constants or not terms[0].kind.startswith("NllLoss"):
        return None
    node = terms[0].node
    is_plain = is_a_mean(terms[0]) and _torch.saved(node, "weight") is None
    return target_count(node) if is_plain else None


def mean_over(count: float) -> TermRecord:
    factors = [1 / count if count else math.inf]
    return TermRecord("", factors, {}, {"given": Mean(count, 1.0)}, is_empty=not count)


def read(terms: list[Term], rows: int | None, stated: StatedCount | None) -> Record:
    is_a_loop = rows == len(terms) and all(map(_is_of_one_row, terms))
    if is_a_loop and _are_averaged(terms):  # which is one mean, and not several terms
        return Record([mean_over(len(terms))])
    if is_a_loop and len(terms) > 1:
        return Record([], obstacle="The loss is a sum over its rows, and not a mean.")
    if obstacle := next(filter(None, (_obstacle(each, terms, rows) for each in terms)), None):
        return Record([], obstacle=obstacle)
    kinds = Counter[str]()
    records = []
    for term in terms:
        kinds[term.kind] += 1
        name = f"{term.kind} {kinds[term.kind]}"
        records.append(TermRecord(name, _factors(term), _counts(term, rows)))
    if _are_chunks(terms, records, stated):
        total = {"targets": sum(each.counts["targets"] for each in records)}
        terms, records = terms[:1], [TermRecord(records[0].name, records[0].factors, total)]
    # Label smoothing divides its second term by the count of the first.
    shared = next(({"shared": each.counts["targets"]} for each in records if _is_ce(each)), {})
    for term, record in zip(terms, records, strict=True):
        record.counts |= shared
        record.class_weights = statistics.class_weights_of(term)
        record.has_normalized_weights = statistics.has_normalized_weights(term)
        record.means = dict(_own_means(term, record))
        if stated is not None:
            _read_the_stated_count(term, record, stated, is_alone=len(records) == 1)
        has_no_targets = _is_ce(record) and not record.counts["targets"]
        has_no_targets |= (
            math.isnan(record.counts.get("mask 0", 0)) and not record.counts["mask 0, filled"]
        )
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


def _obstacle(term: Term, terms: list[Term], rows: int | None) -> str | None:
    if term.is_compiled:
        cause = "The loss is computed by compiled code, which hides its count."
    elif term.is_opaque:
        cause = f"The loss comes from the kernel {term.kind}, which hides its count."
    elif not is_a_reduction(term):
        cause = (
            f"The loss ends in {term.kind or 'an operation'}, and not in a sum or a mean. A "
            "function of a mean, such as its root, does not add up over micro-batches."
        )
    elif len(terms) == rows != 1 and _are_averaged(terms) and _first_size(term) % len(terms):
        cause = f"The loss's {rows} terms may be its {rows} rows or as many tasks."
    else:
        return None
    return f"{cause} {GIVE_A_COUNT}"


def _first_size(term: Term) -> int:
    return (shape_of_items(term) or (1,))[0]


def _are_averaged(terms: list[Term]) -> bool:
    return all(any(same(c, 1 / len(terms)) for c in each.constants) for each in terms)


def _is_of_one_row(term: Term) -> bool:
    picks = (node for node in nodes_near(term) if kind_of(node) in ("Select", "Unbind"))
    return any(_torch.saved(node, "dim") == 0 for node in picks)


def _is_ce(record: TermRecord) -> bool:
    return "targets" in record.counts


def _factors(term: Term) -> list[float]:
    factors = list(term.constants)
    if term.kind in ("Mean", "Sum"):
        found = (statistics.scale_of(each, is_a_mean(term)) for each in inner_factors(term))
        factors += [each for each in found if each is not None]
    if is_a_mean(term):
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
        for place, each in enumerate(map(statistics.before_broadcasting, item_weights(term))):
            masks[f"mask {place} as given"] = float(each.sum(dtype=torch.float64))
            masks[f"mask {place}, filled"] = float(each.nan_to_num().count_nonzero())
        counts = items | masks if is_a_mean(term) else masks | items
        least = min(rows or 1, 2)  # an axis of one is no count of several rows
        counts |= {f"axis {place}": size for place, size in enumerate(sizes) if size >= least}
    return counts | ({"rows": rows} if rows else {})


def _are_chunks(terms: list[Term], records: list[TermRecord], stated: StatedCount | None) -> bool:
    """Summed cross-entropies that are divided by their joint count."""
    if len(records) < 2 or any(map(is_a_mean, terms)):
        return False
    if not all(_is_ce(each) and each.factors == records[0].factors for each in records):
        return False
    total = sum(each.counts["targets"] for each in records)
    if stated is not None and total in stated.label_counts:
        return True
    return not total or others_than(records[0].factors, 1 / total) is not None


def _own_means(term: Term, record: TermRecord) -> Iterator[tuple[str, Mean]]:
    for name, count in record.counts.items():
        # With no targets, the division is by 0 or by a guard such as clamp(min=1).
        is_guarded = any(not abs(each) < 1 for each in record.factors)
        if not count and (is_guarded or (is_a_mean(term) and name.endswith("filled"))):
            yield name, Mean(0, None)
        elif count > 0 and (left := _beside(term, record.factors, _as_rounded(count))) is not None:
            yield name, Mean(count, abs(math.prod(left)))


def _as_rounded(count: float) -> list[float]:
    rounded = (float(torch.tensor(count, dtype=each)) for each in (torch.bfloat16, torch.float16))
    return [count, *filter(None, rounded)]


def _beside(term: Term, factors: list[float], counts: list[float]) -> list[float] | None:
    """The factors that are left beside a division by one of the counts."""
    count = counts[0]
    for divisor in counts:
        if (left := others_than(factors, 1 / divisor)) is not None:
            return left
    for width in widths_of(term):
        if any(same(abs(each), 1 / (count * width)) for each in factors):
            return [*(others_than(factors, 1 / (count * width)) or []), 1 / width]
    return None


def _read_the_stated_count(
    term: Term, record: TermRecord, stated: StatedCount, is_alone: bool
) -> None:
    """The term's own count takes its place where the stated one was meant to be that."""
    is_own = any(same(each.count, stated.value) for each in record.means.values())
    if is_own or (left := _beside(term, record.factors, [stated.value])) is None:
        return
    if stated.ranks > 1 and stated.ranks in left:
        left.remove(stated.ranks)
    own = [record.counts[n] for n in ("unweighted", "targets", "mask 0") if n in record.counts]
    is_meant = is_alone and _is_ce(record)
    count = next((n for n in own if is_meant or n in stated.label_counts), stated.count)
    record.means = {"stated": Mean(count, coefficient := abs(math.prod(left)))}
    if count and 0 < record.weight < math.inf:
        record.repair = coefficient / count / record.weight
        record.factors = [*left, 1 / count]
