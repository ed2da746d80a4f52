"""Exact accumulation for a loop that is handed one micro-batch at a time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls.objective import Objective, WindowResult
from accum_impls.terms import mean_loss
from accum_impls.window import Window


class Stream:
    """`add` each micro-batch, then `finish` the window. The next `add` starts another.

    The window's count is known only at its end. So each sum is divided by a provisional count, and
    `finish` corrects the gradient. One factor cannot do that for several terms, and FSDP2 has to
    know the number of passes: there `add` keeps a copy of the micro-batch, and `finish` runs it.
    """

    _window: Window | None
    _provisional: Tensor | None
    _kept: list[Any]

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        *,
        scaler: GradScaler | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        self._model, self._objective, self._scaler, self._group = model, objective, scaler, group
        self._start()

    def add(self, batch: Any) -> None:
        window = self._window = self._window if self._window is not None else self._new_window([])
        counts = window.counts(batch)
        if self._provisional is None and (
            self._kept or len(counts) > 1 or window.ranks.meets_in_forward
        ):
            self._kept.append(copy.deepcopy(batch))  # a loader may reuse its buffers
            return
        if len(counts) > 1:
            raise ValueError(
                "The objective's count has to have the same terms for each micro-batch."
            )
        ((name, count),) = counts.items()
        self._provisional = self._count_to_divide_by(count)
        window.add_counts(counts)
        with window.ranks.average_gradients(False):
            window.backward(mean_loss(window.forward(batch), {name: self._provisional}))

    def finish(self) -> WindowResult:
        """Every rank calls this, also one that was given no micro-batch."""
        window, provisional, kept = self._window, self._provisional, self._kept
        self._start()
        if window is None or provisional is None:
            return self._run(kept)
        (count,) = window.global_counts().values()
        # DDP averages: × ranks makes that a sum.
        self._scale_gradients(torch.where(count == 0, 0.0, provisional * window.ranks.size / count))
        window.ranks.idle_pass(syncs=True)
        return window.result()

    def _start(self) -> None:
        self._window, self._provisional, self._kept = None, None, []

    def _new_window(self, micro_batches: list[Any], *, is_open: bool = True) -> Window:
        given = self._model, micro_batches, self._objective, self._scaler, self._group
        return Window(*given, is_open=is_open)

    def _run(self, micro_batches: list[Any]) -> WindowResult:
        window = self._new_window(micro_batches, is_open=False)
        if not window.ranks.is_sharded:
            window.ranks.idle_pass(syncs=False)  # as the first `add` did on the other ranks
        global_counts = window.global_counts()
        for batch, syncs in window:
            with window.ranks.average_gradients(syncs):
                window.backward(mean_loss(window.forward(batch), global_counts) * window.ranks.size)
        return window.result()

    def _count_to_divide_by(self, count: Tensor) -> Tensor:
        if self._provisional is None:
            return count
        if self._scaler is None or not self._scaler.is_enabled():
            return torch.where(self._provisional == 0, count, self._provisional)
        # In fp16 a small first count would overflow, so it is the count so far.
        so_far = self._provisional + count
        self._scale_gradients(torch.where(so_far == 0, 0.0, self._provisional / so_far))
        return so_far

    def _scale_gradients(self, factor: Tensor) -> None:
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
