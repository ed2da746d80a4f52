"""Makes exact a window whose forward and backward passes a framework runs.

Each loss goes backward as its plain sum ÷ a provisional count. When the window's records are
complete, one factor on the gradient puts the true count in its place.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accum_impls import _torch
from accum_impls._core.trained_tensors import scale_
from accum_impls._loss_graph.reductions import Term
from accum_impls._trainers import coupling, reading
from accum_impls._trainers.factors import Division, Solution, UnequalCountsError, solve
from accum_impls._trainers.job import Job, MicroBatch
from accum_impls._trainers.recorder import Recorder
from accum_impls._trainers.records import MAIN, Record
from accum_impls._trainers.side_gradients import SideGradients
from accum_impls._trainers.terms import split_loss

# A lone cross-entropy's count and loss stay on the GPU until the window ends.
_Entry = Record | tuple[Tensor | int, Tensor]


class Accumulator:
    def __init__(self, job: Job, separate_terms: bool) -> None:
        self._job, self._side = job, SideGradients(job.parameters, job.ranks)
        self.recorder = Recorder(job, self._side, separate_terms)
        self._provisional: float | None = None
        self._coefficient, self._passes = 1.0, 0
        self.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries: list[_Entry] = []
        self._factors: dict[str, float] | None = None
        self._witness: tuple[Tensor, Tensor, int] | None = None
        self._obstacle: str | None = None
        self._side.clear()

    def add(self, loss: Tensor, micro: MicroBatch) -> Tensor:
        """The same value, whose backward pass has the provisional weight."""
        self._division, self._passes = micro.division, self._passes + 1
        if self._passes == 1:
            self._layers = coupling.Layers(self._job.models())
        terms, penalties = split_loss(loss, micro.was_divided_by_one)
        if cause := self.recorder.coupling(terms, micro, is_first=self._passes == 1):
            self.refuse(cause)
        count = reading.lone_count(terms + penalties) if micro.count is None else None
        sizes: dict[str, Any]
        if count is None:
            record = self.recorder.record(loss, terms, penalties, micro, self._has_begun())
            sizes = {g: record.size(g) for g in (MAIN, *(each.group for each in record.terms))}
        else:
            sizes = {MAIN: count}
        self._entries.append(record if count is None else (count, loss.detach()))
        if self._provisional is None:
            self._provisional = self._first_guess(float(sizes[MAIN]), terms, micro.division.k)
        scale = micro.applied_later / self._provisional
        weights = {group: size * scale for group, size in sizes.items()}
        return self._weighted(loss, weights) if loss.requires_grad else loss

    def finish(self, division: Division | None = None) -> tuple[float, float]:
        """The window's mean loss and its count. Every rank calls it, and all refuse together."""
        division = division or self._division
        self._obstacle = self._obstacle or self._layers.coupling(self._passes, division.k)
        own = list(map(_as_record, self._entries))
        own[0].obstacle = self._obstacle or own[0].obstacle
        by_rank = self._gather(own)
        solution = self._solve(by_rank, division)
        assert self._provisional is not None
        scale = self._provisional * self._job.ranks
        self._factors = {group: each * scale for group, each in solution.factors.items()}
        self._coefficient = solution.coefficient or self._coefficient
        records = [each for own in by_rank for each in own]
        if total := sum(each.size() for each in records):
            self._provisional = _power_of_two(max(total / self._job.ranks, self._provisional / 2))
        parts = (
            loss * each.size(group) * solution.factors.get(group, 0.0)
            for each in records
            for group, loss in each.losses.items()
            if each.size(group)
        )
        return sum(parts), solution.count

    def take_factor(self) -> float:
        """Ends a finished window, and leaves it to the caller to scale the gradient."""
        factor = (self._factors or {}).get(MAIN, 1.0)
        self.clear()
        return factor

    def correct(self) -> None:
        """Ends a finished window, after its last backward pass."""
        if (factors := self._factors) is None:
            return
        if (factor := factors.get(MAIN, 1.0)) != 1:
            gradients = [each.grad for each in self._job.parameters() if each.grad is not None]
            scale_(gradients, torch.tensor(factor, dtype=torch.float64))
        self._side.put_back({group: each for group, each in factors.items() if group != MAIN})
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

    def _has_begun(self) -> bool:
        return any(
            not isinstance(e, Record) or any(not t.is_empty for t in e.terms) for e in self._entries
        )

    def _weighted(self, loss: Tensor, weights: dict[str, Any]) -> Tensor:
        def weigh(gradient: Tensor) -> Tensor:
            for group, weight in weights.items():
                if group != MAIN and weight:
                    self._side.add(group, loss, gradient * weight)
            return (gradient * weights[MAIN]).to(gradient)

        weighted = loss.clone()
        weighted.register_hook(weigh)
        return weighted

    def _first_guess(self, size: float, terms: list[Term], k: int) -> float:
        """Rather too large, since fp16 would overflow on a count that is too small."""
        entropies = (each for each in terms if each.kind.startswith("NllLoss"))
        items = [_torch.saved(each.node, "target").numel() for each in entropies]
        return _power_of_two(k * max(self._gather(max(size, 1, *items))))

    def _solve(self, by_rank: list[list[Record]], division: Division) -> Solution:
        try:
            return solve(by_rank, division, self._coefficient)
        except ValueError as error:
            if self._job.is_one_batch(division) and len(self) == 1:  # which is exact as it stands
                return Solution({MAIN: 1 / (by_rank[0][0].size() or 1)}, None, 1)
            self.clear()
            has_terms = any(each.has_several_terms for own in by_rank for each in own)
            if isinstance(error, UnequalCountsError) or not has_terms:
                raise
            raise ValueError(coupling.balance_loss_in(self._job.models()) or str(error)) from None

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._job.ranks
        if self._job.ranks > 1:
            dist.all_gather_object(values, value)
        return values


def _as_record(entry: _Entry) -> Record:
    if isinstance(entry, Record):
        return entry
    term = reading.mean_over(float(entry[0]))
    term.name, term.means = "NllLoss 1", {"targets": term.means["given"]}
    return Record([term], {MAIN: float(entry[1])})


def _power_of_two(number: float) -> float:
    """Dividing by one rounds nothing, so a resumed run repeats the bits of an unbroken one."""
    return 2.0 ** math.ceil(math.log2(number))
