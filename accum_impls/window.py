"""The bookkeeping that every strategy needs, so that each loop shows only its own weighting."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_impls.autocast import without_autocast
from accum_impls.batches import row_count
from accum_impls.objective import Objective, WindowResult
from accum_impls.parallel import Ranks
from accum_impls.terms import Terms, add_terms, as_terms, mean_loss


class Window:
    """The micro-batches of one optimizer step on this rank."""

    def __init__(
        self,
        model: nn.Module,
        micro_batches: Iterable[Any],
        objective: Objective,
        scaler: GradScaler | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        if isinstance(micro_batches, Tensor) or hasattr(micro_batches, "keys"):
            raise TypeError("Expected a list of micro-batches, got one batch: try split(batch, 4).")
        self._micro_batches = list(micro_batches)
        if not self._micro_batches:
            raise ValueError("A window needs at least one micro-batch on every rank.")
        parameter = next(model.parameters(), None)
        if parameter is None:
            raise ValueError("The model has no parameters.")
        self._model, self._objective, self._scaler = model, objective, scaler
        self._device = parameter.device
        self._loss_dtype = torch.promote_types(parameter.dtype, torch.float32)
        self._local_sums: Terms = {}
        self._global_counts: Terms | None = None
        self.ranks = Ranks(model, group)

    def __len__(self) -> int:
        return len(self._micro_batches)

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        """Each micro-batch, and whether it is the last."""
        for position, batch in enumerate(self._micro_batches, start=1):
            yield batch, position == len(self)

    def counts(self, batch: Any) -> Terms:
        return as_terms(self._objective.count(batch), self._device)

    def global_counts(self) -> Terms:
        """The counts of all micro-batches on all ranks. One collective, the first time."""
        if self._global_counts is None:
            self._global_counts = self.ranks.sum(self._local_counts())
        return self._global_counts

    def global_rows(self) -> Tensor:
        """The rows of all micro-batches on all ranks. One collective."""
        local_rows = sum(row_count(batch) for batch in self._micro_batches)
        return self.ranks.sum(as_terms({"rows": local_rows}, self._device))["rows"]

    def forward(self, batch: Any) -> Terms:
        """The micro-batch's summed loss, which is also noted for `result`."""
        sums = as_terms(self._objective.loss(self._model, batch), self._device)
        self._local_sums = add_terms([self._local_sums, sums])
        return sums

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
        with without_autocast(self._device):
            loss.backward()
        self.ranks.finish_reduction(loss)

    def result(self) -> WindowResult:
        """The true mean loss, whatever weights the gradient got. One collective."""
        counts = self._global_counts or self._local_counts()
        local = {
            ("sum", name): self._local_sums.get(name, torch.zeros_like(count))
            for name, count in counts.items()
        }
        if self._global_counts is None:
            local |= {("count", name): count for name, count in counts.items()}
        totals = self.ranks.sum(local)
        global_sums = {name: totals["sum", name] for name in counts}
        global_counts = self._global_counts or {name: totals["count", name] for name in counts}
        return WindowResult(mean_loss(global_sums, global_counts).to(self._loss_dtype))

    def _local_counts(self) -> Terms:
        return add_terms(self.counts(batch) for batch in self._micro_batches)
