"""Makes the record of each micro-batch, and prepares its graph for the backward pass."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from accum_impls._containers import tensors_in
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls._loss_graph.reductions import Term
from accum_impls._trainers import coupling, reading
from accum_impls._trainers.job import Job, MicroBatch
from accum_impls._trainers.records import MAIN, Record, TermRecord, same
from accum_impls._trainers.side_gradients import Groups, SideGradients, obstacle_to_separating
from accum_impls._trainers.terms import (
    is_a_reduction,
    shape_of_items,
    value_in,
    whole_factors,
    widths_of,
)


class Recorder:
    def __init__(self, job: Job, side: SideGradients, separate_terms: bool) -> None:
        self.separate_terms = separate_terms
        self._job, self._side, self._groups = job, side, Groups()
        self._uncoupled: set[tuple[Any, ...]] = set()

    def coupling(self, terms: list[Term], micro: MicroBatch, is_first: bool) -> str | None:
        """Looked for once in each form that the loss takes. Two rows can hide it, so then twice."""
        form = (*dict.fromkeys(each.kind for each in terms), min(len(terms), 8))
        if form in self._uncoupled or not terms:
            return None
        readable = list(filter(is_a_reduction, terms))
        sizes = (size for each in readable for size in shape_of_items(each))
        rows = _rows_of(micro.batch) or next(sizes, 0) or 1
        pooling = coupling.pooling_in_loss(readable, rows)
        cause = pooling and coupling.balance_loss_in(self._job.models())
        cause = cause or coupling.coupling_in_loss(readable, rows)
        cause = cause or (pooling if micro.count is None else None)
        if cause is None and (rows > 2 or not is_first):
            self._uncoupled.add(form)
        return cause

    def record(
        self,
        loss: Tensor,
        terms: list[Term],
        penalties: list[Term],
        micro: MicroBatch,
        has_begun: bool,
    ) -> Record:
        """A window `has_begun` once a term with targets has gone backward."""
        rows = _rows_of(micro.batch)
        if micro.count is not None:
            record = Record([reading.mean_over(float(micro.count))])
        else:
            record = reading.read(terms, rows, micro.stated)
        _note_constants(record, terms, penalties, micro)
        if len(record.terms) == len(terms) == 1 and micro.count is None:
            record.terms[0].whole_factors = whole_factors(loss, terms[0])
        if micro.count is None and _is_divided_by(rows, penalties, micro):
            record.obstacle = (
                f"A penalty on the weights is divided by {rows}, which is also the number of rows. "
                "The full batch has more rows, so multiply it by a fixed number."
            )
        if record.terms and not self._job.is_one_batch(micro.division):
            self._groups.assign(record.terms, has_begun, self.separate_terms)
        # Chunks have one record for all of them.
        own = [
            record.terms[min(n, len(record.terms) - 1)] for n in range(len(terms)) if record.terms
        ]
        is_split = any(each.group != MAIN for each in own)
        if is_split:
            job = self._job
            found = obstacle_to_separating(loss, terms + penalties, job.models(), job.is_sharded)
            if found is not None:
                return Record([], obstacle=record.obstacle or found, has_several_terms=True)
        # Asking for a term's value would start a sharded model's backward hooks.
        values = (lambda _: None) if self._job.is_sharded else partial(value_in, loss)
        record.losses = _losses(loss, terms, own, bool(penalties), values)
        if is_split:
            groups = [each.group for each in own] + [MAIN] * len(penalties)
            self._side.separate(terms + penalties, groups)
        for term, each in zip(terms, own, strict=False):
            if each.repair != 1:
                term.node.register_prehook(partial(_times, each.repair))
        if any(each.is_empty for each in record.terms):
            _send_no_nan_back(loss)
        return record


def _note_constants(
    record: Record, terms: list[Term], penalties: list[Term], micro: MicroBatch
) -> None:
    """Those that may be a division by k."""
    everything = terms + penalties
    record.has_several_terms = len(terms) > 1
    record.outermost = reading.outermost_constant(everything, micro.count)
    shares_one = len({each.constants[:1] for each in everything}) == 1
    first = everything[0] if everything else None
    if first is not None and shares_one and first.divisors:
        record.ends_in_a_division = same(first.constants[0] * first.divisors[0], 1)
    inner = [each.divisors[int(record.ends_in_a_division) :] for each in everything]
    if record.terms and len(record.terms) == len(terms) and micro.count is None:
        counts = [
            [mean.count * n for mean in each.means.values() for n in (1, *widths_of(term))]
            for term, each in zip(terms, record.terms, strict=True)
        ]
        counts += [[]] * len(penalties)
        found = (Counter(own) - Counter(set(n)) for own, n in zip(inner, counts, strict=True))
        record.divisors = [divisor for each in found for divisor in each]
        record.penalties = [float(f"{math.prod(each.constants):.5g}") for each in penalties]


def _is_divided_by(rows: int | None, penalties: list[Term], micro: MicroBatch) -> bool:
    may_be_k = rows == 1 and micro.division.reads_as_one
    return not may_be_k and any(rows in each.divisors for each in penalties)


def _losses(
    loss: Tensor,
    terms: list[Term],
    own: list[TermRecord],
    has_penalties: bool,
    value_of: Callable[[Term], float | None],
) -> dict[str, float]:
    """Each group's part of the loss. What cannot be told apart goes to one of its terms."""
    total = float(loss.detach().sum())
    repairs = {each.repair for each in own} | ({1.0} if has_penalties or not own else set())
    if len(repairs) == 1 and all(each.group == MAIN for each in own):
        return {MAIN: total * repairs.pop()}
    parts, unknown = dict.fromkeys((MAIN, *(each.group for each in own)), 0.0), []
    for term, each in zip(terms, own, strict=True):
        value = 0.0 if each.is_empty else value_of(term)
        if value is None:
            unknown.append(each)
        else:
            parts[each.group] += value * each.repair
            total -= value
    if math.isfinite(total):
        parts[unknown[0].group if unknown else MAIN] += total
    return parts


def _times(factor: float, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each if each is None else each * factor for each in gradients)


def _rows_of(batch: Any) -> int | None:
    return next((len(each) for each in tensors_in(batch) if each.dim()), None)


def _send_no_nan_back(loss: Tensor) -> None:
    """A term without targets is 0 ÷ 0, which even a weight of 0 would not stop."""

    def finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, 0, 0) for g in gradients)

    for node in nodes_below([loss.grad_fn]):
        if node.next_functions:
            node.register_hook(finite)
