"""Makes exact a window whose forward and backward passes a framework runs.

Each loss goes backward as its plain sum ÷ a provisional count. When the window's records are
complete, one factor on the gradient puts the true count in its place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._containers import tensors_in
from accum_impls._core.trained_tensors import scale_
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls._loss_graph.reductions import Term, terms_of
from accum_impls._trainers import coupling, reading
from accum_impls._trainers.factors import Division, Solution, UnequalCountsError, solve
from accum_impls._trainers.reading import StatedCount
from accum_impls._trainers.records import Record
from accum_impls._trainers.side_gradients import SideGradients, groups_of, obstacle_to_separating

Count = Callable[[Any], Tensor | float]


@dataclass(frozen=True)
class Options:
    count: Count | None = None
    separate_terms: bool = False
    tuned: bool = False
    max_tokens: int | None = None


@dataclass(frozen=True)
class Job:
    """What the framework trains. Its ranks average their gradients."""

    models: Callable[[], list[nn.Module]]
    optimizers: Callable[[], list[Any]]
    ranks: int
    is_sharded: bool = False  # in a way that the models do not show

    def parameters(self) -> list[Tensor]:
        groups = (group for each in self.optimizers() for group in each.param_groups)
        found = [each for group in groups for each in group["params"]]
        found += (each for model in self.models() for each in model.parameters())
        return [each for each in dict.fromkeys(found) if each.requires_grad]


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # None where it cannot be seen
    division: Division
    applied_later: float  # what the framework will still divide this loss by
    count: Tensor | float | None = None  # the loss's denominator, if that is known
    stated: StatedCount | None = None
    ends_in_a_division_by_one: bool = False  # the framework's own, which says nothing of the loss


class Accumulator:
    def __init__(self, job: Job, separate_terms: bool) -> None:
        self.separate_terms = separate_terms
        self._job, self._side = job, SideGradients(job.parameters, job.ranks)
        self._provisional: float | None = None
        self._coefficient, self._passes = 1.0, 0
        self._groups: list[int] = []
        self._uncoupled: set[tuple[str, ...]] = set()
        self.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        # A lone cross-entropy's count and every loss stay on the GPU until the window ends.
        self._entries: list[tuple[Record | Tensor | float, Tensor]] = []
        self._factors: dict[int, float] | None = None
        self._witness: tuple[Tensor, Tensor, int] | None = None
        self._obstacle: str | None = None
        self._side.clear()

    def add(self, loss: Tensor, micro: MicroBatch) -> Tensor:
        """The same value, whose backward pass has the provisional weight."""
        self._division, rows = micro.division, _rows_of(micro.batch)
        self._passes += 1
        if self._passes == 1:
            self._layers = coupling.Layers(self._job.models())
        terms = terms_of(loss) if loss.requires_grad and loss.numel() == 1 else []
        if micro.ends_in_a_division_by_one:
            terms = [_without_a_leading_one(each) for each in terms]
        own = reading.batch_terms(terms) if terms else []
        self._look_for_coupling(own, rows)
        entry: Record | Tensor | float | None
        entry = reading.lone_count(terms) if micro.count is None else None
        if entry is None:
            entry = self._read(loss, terms, own, rows, micro)
        self._entries.append((entry, loss.detach().sum()))
        if self._provisional is None:
            self._provisional = self._first_guess(entry, own, micro.division.k)
        if not loss.requires_grad:
            return loss
        scale = micro.applied_later / self._provisional
        if isinstance(entry, Record):
            if any(each.is_empty for each in entry.terms):
                _send_no_nan_back(loss)
            groups = {0, *(each.group for each in entry.terms)}
            return self._weighted(loss, {each: entry.size(each) * scale for each in groups})
        return self._weighted(loss, {0: entry * scale})

    def finish(self, division: Division | None = None) -> tuple[float, float]:
        """The window's mean loss and its count. Every rank calls it, and all refuse together."""
        division = division or self._division
        self._obstacle = self._obstacle or self._layers.coupling(self._passes, division.k)
        own = [_as_record(*each) for each in self._entries]
        own[0].obstacle = self._obstacle or own[0].obstacle
        by_rank = self._gather(own)
        solution = self._solve(by_rank, division)
        assert self._provisional is not None
        scale = self._provisional * self._job.ranks
        self._factors = {group: each * scale for group, each in solution.factors.items()}
        self._coefficient = solution.coefficient or self._coefficient
        records = [each for own in by_rank for each in own]
        if total := sum(each.size(0) for each in records):
            self._provisional = _power_of_two(max(total / self._job.ranks, self._provisional / 2))
        summed = sum(each.loss * each.size(0) for each in records if each.size(0))
        return summed * solution.factors.get(0, 0.0), solution.count

    def take_factor(self) -> float:
        """Ends a finished window, and leaves it to the caller to scale the gradient."""
        factor = (self._factors or {}).get(0, 1.0)
        self.clear()
        return factor

    def correct(self) -> None:
        """Ends a finished window, after its last backward pass."""
        if (factors := self._factors) is None:
            return
        if (factor := factors.get(0, 1.0)) != 1:
            gradients = [each.grad for each in self._job.parameters() if each.grad is not None]
            scale_(gradients, torch.tensor(factor, dtype=torch.float64))
        self._side.put_back({group: each for group, each in factors.items() if group})
        self.clear()

    def note_gradient(self) -> None:
        """After a backward pass, so that `require_an_intact_gradient` can tell a change."""
        if self._witness is None or self._witness[0].grad is None:
            parameter = next((p for p in self._job.parameters() if p.grad is not None), None)
        else:
            parameter = self._witness[0]
        if parameter is not None and parameter.grad is not None:
            self._witness = parameter, parameter.grad, _torch.version_of(parameter.grad)

    def require_an_intact_gradient(self, remedy: str) -> None:
        if self._witness is None or self._job.is_sharded:
            return
        parameter, gradient, version = self._witness
        is_changed = parameter.grad is gradient and _torch.version_of(gradient) != version
        if parameter.grad is None or is_changed:
            self.refuse(f"The gradient was cleared or clipped before its window ended. {remedy}")

    def require_no_gradient(self, remedy: str) -> None:
        """At a window's start. Its factor would scale an earlier one too."""
        groups = (group for each in self._job.optimizers() for group in each.param_groups)
        found = (each.grad for group in groups for each in group["params"] if each.grad is not None)
        gradient = None if self._job.is_sharded else next(found, None)
        if gradient is not None and gradient.any():
            self.refuse(f"The gradient of an earlier window was not cleared. {remedy}")

    def refuse(self, cause: str) -> None:
        """At the window's end, where the other ranks hear of it."""
        self._obstacle = self._obstacle or cause

    def _read(
        self, loss: Tensor, terms: list[Term], own: list[Term], rows: int | None, micro: MicroBatch
    ) -> Record:
        if micro.count is None:
            record = reading.read(own, rows, micro.stated)
        else:
            record = Record([reading.mean_over(float(micro.count))])
        record.outermost = reading.outermost_constant(terms, micro.count)
        record.ends_in_a_division = reading.ends_in_a_division(loss)
        if len(record.terms) > 1 and not self._is_one_batch(micro.division):
            groups = self._groups_for(record)
            if any(groups):
                job = self._job
                record.obstacle = obstacle_to_separating(loss, terms, job.models(), job.is_sharded)
            if any(groups) and record.obstacle is None:
                by_node = {each.node: group for each, group in zip(own, groups, strict=True)}
                self._side.separate(terms, [by_node.get(each.node, 0) for each in terms])
                for term, group in zip(record.terms, groups, strict=True):
                    term.group = group
        return record

    def _groups_for(self, record: Record) -> list[int]:
        """Terms that were apart once stay so, and a window keeps the groups that it began with."""
        if self.separate_terms:
            return list(range(len(record.terms)))
        if all(each.is_empty for each in record.terms):
            return [0] * len(record.terms)
        earlier = (t for e, _ in self._entries if isinstance(e, Record) for t in e.terms)
        if len(self._groups) != len(record.terms):
            self._groups = groups_of(record.terms)
        elif all(t.is_empty for t in earlier) and not any(t.is_empty for t in record.terms):
            pairs = list(zip(self._groups, groups_of(record.terms), strict=True))
            self._groups = [pairs.index(each) for each in pairs]
        return self._groups

    def _weighted(self, loss: Tensor, weights: dict[int, Any]) -> Tensor:
        def weigh(gradient: Tensor) -> Tensor:
            for group, weight in weights.items():
                if group and weight:
                    self._side.add(group, loss, gradient * weight)
            return (gradient * weights[0]).to(gradient)

        weighted = loss.clone()
        weighted.register_hook(weigh)
        return weighted

    def _look_for_coupling(self, terms: list[Term], rows: int | None) -> None:
        """Once for each form that the loss takes."""
        form = tuple(dict.fromkeys(each.kind for each in terms))
        form += (str(min(len(terms), 8)),)
        if form in self._uncoupled or not terms:
            return
        readable = [each for each in terms if reading.is_a_reduction(each)]
        rows = rows or next((n for each in readable for n in reading.shape_of_items(each)), 1)
        if cause := coupling.coupling_in_loss(readable, rows):
            self.refuse(cause)
        elif rows > 2 or self._entries:
            self._uncoupled.add(form)

    def _first_guess(self, entry: Record | Tensor | float, terms: list[Term], k: int) -> float:
        """Rather too large, since fp16 would overflow on a count that is too small."""
        size = entry.size(0) if isinstance(entry, Record) else float(entry)
        entropies = (each for each in terms if each.kind.startswith("NllLoss"))
        items = [_torch.saved(each.node, "target").numel() for each in entropies]
        return _power_of_two(k * max(self._gather(max(size, 1, *items))))

    def _solve(self, by_rank: list[list[Record]], division: Division) -> Solution:
        try:
            return solve(by_rank, division, self._coefficient)
        except ValueError as error:
            if self._is_one_batch(division) and len(self) == 1:  # which is exact as it stands
                return Solution({0: 1 / (by_rank[0][0].size(0) or 1)}, None, 1)
            self.clear()
            has_terms = any(len(each.terms) > 1 for own in by_rank for each in own)
            if isinstance(error, UnequalCountsError) or not has_terms:
                raise
            raise ValueError(coupling.balance_loss_in(self._job.models()) or str(error)) from None

    def _is_one_batch(self, division: Division) -> bool:
        return division.k == self._job.ranks == 1

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._job.ranks
        if self._job.ranks > 1:
            dist.all_gather_object(values, value)
        return values


def _without_a_leading_one(term: Term) -> Term:
    return replace(term, constants=term.constants[1:]) if term.constants[:1] == (1,) else term


def _as_record(entry: Record | Tensor | float, loss: Tensor) -> Record:
    record = entry if isinstance(entry, Record) else Record([reading.mean_over(float(entry))])
    record.loss = float(loss)
    return record


def _rows_of(batch: Any) -> int | None:
    return next((len(each) for each in tensors_in(batch) if each.dim()), None)


def _power_of_two(number: float) -> float:
    """Dividing by one rounds nothing, so a resumed run repeats the bits of an unbroken one."""
    return 2.0 ** math.ceil(math.log2(number))


def _send_no_nan_back(loss: Tensor) -> None:
    """A term without targets is 0 ÷ 0, which even a weight of 0 would not stop."""

    def finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, 0, 0) for g in gradients)

    for node in nodes_below([loss.grad_fn]):
        if node.next_functions:
            node.register_hook(finite)
