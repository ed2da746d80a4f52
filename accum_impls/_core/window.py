"""The bookkeeping that every strategy needs, so that each loop shows only its own weighting."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_impls._batches.packing import rows_of
from accum_impls._core.autocast import without_autocast
from accum_impls._core.deferred_sync import current_deferral
from accum_impls._core.filler_passes import fillers_for, require_equal_passes
from accum_impls._core.fp32_sums import Fp32Sums, needs_fp32_sums
from accum_impls._core.parallel import Ranks
from accum_impls._core.recount import Correction, Recount, ReportedCount
from accum_impls._core.rope import FullBatchRope, length_dependent_ropes
from accum_impls._core.terms import Terms, add_terms, as_terms
from accum_impls._core.totals import Totals
from accum_impls._core.trained_tensors import Trained, scale_
from accum_impls._objective import Objective, WindowResult


class Window:
    """The micro-batches of one optimizer step on this rank. An open one is given them later.

    `may_recut` is for a strategy whose gradient is the same however the rows are split. The loss
    may then put other micro-batches with the same rows in place of those that it cannot run.
    """

    def __init__(
        self,
        model: nn.Module,
        micro_batches: Iterable[Any],
        objective: Objective,
        scaler: GradScaler | None,
        group: "dist.ProcessGroup | None",
        *,
        sync_each: bool = False,
        is_open: bool = False,
        may_recut: bool = False,
    ) -> None:
        self._micro_batches = as_list(micro_batches)
        self._model, self._objective, self._scaler = model, objective, scaler
        self.ranks = Ranks(model, group)
        self.device = self.ranks.device
        if not (self._micro_batches or self.ranks.size > 1 or is_open):
            raise ValueError("A window needs at least one micro-batch.")
        if may_recut:
            self._micro_batches = recut(model, self._micro_batches, objective, self.ranks)
        self._loss_dtype = torch.promote_types(next(model.parameters()).dtype, torch.float32)
        self._totals = Totals(self.ranks)
        self._local_sums: Terms = {}
        self._earlier_counts: Terms = {}
        self._listed_counts: Terms | None = None
        self._global_counts: Terms | None = None
        self._deferral = current_deferral()
        # FSDP2 can sync only in a pass of its own.
        self._defers = self._deferral is not None and not self.ranks.meets_in_forward
        self._sync_each = sync_each and not self._defers
        if self.ranks.shares_statistics and not is_open:
            require_equal_passes(self._micro_batches, self.ranks)
        needs_fillers = not is_open and (self.ranks.is_sharded or self._sync_each)
        self.fillers = fillers_for(self._micro_batches, self.ranks) if needs_fillers else []
        self.trained = Trained(model)
        self.fp32_sums = Fp32Sums(self.trained)
        self._sums_in_fp32 = needs_fp32_sums(len(self.fillers) + len(self))
        ropes = [] if is_open else length_dependent_ropes(model)
        self.rope, self._gap = FullBatchRope(ropes, self._micro_batches, self.ranks), 0
        self._recount = Recount(
            is_one_batch=len(self) == self.ranks.size == 1, micro_batches=self._micro_batches
        )
        self._report: ReportedCount | None = None
        self._correction = Correction(self.trained, partial(_counts_of, objective, self.device))

    def __len__(self) -> int:
        return len(self._micro_batches)

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        """Each micro-batch, and whether it syncs. This rank's other passes are made on the way."""
        if self._deferral is not None and self._defers:
            self.ranks.idle_pass(syncs=False)  # DDP's first forward pass makes collectives
            self._deferral.begin(self.ranks)
        passes = [*self.fillers, *self._micro_batches]
        for position, batch in enumerate(passes, start=1):
            is_last = position == len(passes)
            if is_last and (self.ranks.size > 1 or self.ranks.has_fsdp2):  # the sync reads `.grad`
                self.fp32_sums.put_back()
            elif self._sums_in_fp32:
                self.fp32_sums.take_all()
            syncs = self._sync_each or (is_last and not self._defers)
            if position <= len(self.fillers):
                self._fill(batch, syncs)
            else:
                yield batch, syncs
        self.fp32_sums.put_back()
        if self._deferral is not None:
            self._deferral.end()
        if self._defers or not passes:
            self.ranks.idle_pass(syncs=True)

    def counts(self, batch: Any) -> Terms:
        """Right after its forward pass, those that the loss reported if it did."""
        return self._correction.counts(batch)

    def expected_counts(self, batch: Any) -> Terms:
        return _counts_of(self._objective, self.device, batch)

    def add_counts(self, counts: Terms) -> None:
        """Of a micro-batch that is not in the list."""
        self._earlier_counts = add_terms([self._earlier_counts, counts])

    def global_counts(self) -> Terms:
        """The counts of all micro-batches on all ranks. One collective, the first time."""
        if self._global_counts is None:
            (self._global_counts,) = self._totals(self._local_counts())
            self._correction.avoid_a_weight_of_zero(self._global_counts)
        return self._global_counts

    def global_rows(self) -> Tensor:
        """The rows of all micro-batches on all ranks. One collective."""
        local_rows = sum(rows_of(batch) for batch in self._micro_batches)
        return self.ranks.sum(as_terms({"rows": local_rows}, self.device)["rows"])

    def forward(self, batch: Any) -> Terms:
        """The micro-batch's summed loss, which is also noted for `result`."""
        sums = self.trial_forward(batch)
        self.note(batch, sums)
        return sums

    def trial_forward(self, batch: Any) -> Terms:
        """As `forward`, but the window counts it only after `note`."""
        self._gap = self.rope.gap_of(batch)
        with self._recount.listening(), self.rope.closing(self._gap):
            returned = self._objective.loss(self._model, batch)
        self._report = self._recount.report_on(returned)
        return as_terms(returned, self.device)

    def note(self, batch: Any, sums: Terms) -> None:
        report, self._report = self._report, None
        is_first = not self._local_sums
        self._local_sums = add_terms([self._local_sums, sums])
        if self._sums_in_fp32 and (is_first or self.fp32_sums.is_needed):
            self.trained.follow(sums)
        self._correction.note(batch, sums, report)
        self._correction.avoid_a_weight_of_zero(self._global_counts or {})

    def backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            # A loss function may answer a micro-batch without targets with a constant zero.
            if self.ranks.size == 1 and torch.is_grad_enabled() and loss == 0:
                return
            raise ValueError(
                "The objective's loss has no gradient. Check for no_grad(), detach() or item(). "
                "On several ranks, a micro-batch without targets must still run the model."
            )
        if self._scaler is not None:
            loss = self._scaler.scale(loss)
        # The caller may hold autocast around the whole window, and it is meant for forward only.
        with without_autocast(self.device), self.rope.closing(self._gap):
            loss.backward()
        self.ranks.finish_reduction(loss)

    def scale_gradients(self, factor: Tensor) -> None:
        gradients = [each.grad for each in self.trained if each.grad is not None]
        scale_([*gradients, *self.fp32_sums.sums.values()], factor)

    def result(self) -> WindowResult:
        """The true mean loss, whatever weights the gradient got. One collective."""
        counts = add_terms([self._local_counts(), self._correction.differences])
        sums, global_counts = self._totals(self._local_sums, counts)
        self._recount.notes.clear()  # they refer back to it, and would keep the batches alive
        if len(global_counts) == 1:
            self._settle_recount(sum(counts.values()), *global_counts.values())
        means = [
            torch.where(count == 0, 0.0, sums.get(name, 0.0) / count)
            for name, count in global_counts.items()
        ]
        return WindowResult(torch.stack(means).sum().to(self._loss_dtype))

    def _settle_recount(self, own: Any, true: Tensor) -> None:
        for check in self._recount.checks:
            check(own, true)
        # A rank without micro-batches cannot know whether the others' loss reports.
        may_report = self._correction.has_reports or not self._local_sums
        may_differ = self._correction.differences or (self.ranks.size > 1 and may_report)
        if self._global_counts is None or not may_differ:
            return
        (expected,) = self._global_counts.values()
        factor = self._correction.factor(expected, true)
        if not (factor.is_cpu and factor == 1):  # to ask a GPU costs more than to multiply by 1
            self.scale_gradients(factor)

    def _local_counts(self) -> Terms:
        if self._listed_counts is None:
            self._listed_counts = add_terms(map(self.expected_counts, self._micro_batches))
        return add_terms([self._earlier_counts, self._listed_counts])

    def _fill(self, filler: Any, syncs: bool) -> None:
        if not self.ranks.is_sharded:
            self.ranks.idle_pass(syncs)
            return
        with self.ranks.average_gradients(syncs):
            self.backward(0 * torch.stack(list(self.trial_forward(filler).values())).sum())


def recut(model: nn.Module, batches: list[Any], objective: Objective, ranks: Ranks) -> list[Any]:
    own = getattr(objective.loss, "recut", None)
    return batches if own is None else own(model, batches, ranks)


def _counts_of(objective: Objective, device: torch.device, batch: Any) -> Terms:
    return as_terms(objective.count(batch), device)


def as_list(micro_batches: Iterable[Any]) -> list[Any]:
    if isinstance(micro_batches, Tensor) or hasattr(micro_batches, "keys"):
        raise TypeError("Expected a list of micro-batches, got one batch: try split(batch, 4).")
    return list(micro_batches)
