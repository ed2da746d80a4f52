"""Exact accumulation for a loop that is handed one micro-batch at a time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls import _torch
from accum_impls._containers import values_in
from accum_impls._core.fp32_sums import needs_fp32_sums
from accum_impls._core.rope import length_dependent_ropes
from accum_impls._core.terms import Terms, mean_loss
from accum_impls._core.trained_tensors import add_back
from accum_impls._core.window import Window
from accum_impls._objective import Objective, WindowResult

_START_AGAIN = "Clear the gradients, and start the window again with a new Stream."


class Stream:
    """Accumulates exactly in a loop that gets one micro-batch at a time.

    `add` each micro-batch, then `finish` the window. The next `add` starts another. The window's
    count is known only at its end, so each sum is divided by a provisional count, and `finish`
    corrects the gradient. Where one factor cannot do that, or a pass has to know of the later
    ones, `add` keeps a copy of the micro-batch, and `finish` runs it.

    Args:
        model, objective, scaler, group: As for `token_normalized`.
    """

    _window: Window | None
    _provisional: Tensor | None
    _kept: list[Any]
    _earlier: dict[Tensor, Tensor]
    _witness: tuple[Tensor, Tensor, int] | None  # a parameter, its gradient and that one's version

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        *,
        scaler: GradScaler | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        self._model, self._objective, self._scaler, self._group = model, objective, scaler, group
        self._looks_ahead = bool(length_dependent_ropes(model))
        self._is_spoiled = False
        self._names: set[str] = set()
        self._start()

    def add(self, batch: Any) -> None:
        """Runs one micro-batch forward and backward.

        Args:
            batch: The micro-batch. If its forward pass raises, it is not part of the window.

        Raises:
            ValueError: If an earlier backward pass of this window raised, if the gradients were
                changed inside the window, or if the terms differ from the first micro-batch's.
        """
        self._require_an_intact_gradient()
        window = self._window = self._window if self._window is not None else self._open_window()
        counts = window.expected_counts(batch)
        if self._provisional is None and (
            self._kept or self._looks_ahead or len(counts) > 1 or window.ranks.meets_in_forward
        ):
            self._kept.append(_copy_of(batch))
            return
        if len(counts) > 1 or (self._passes and counts.keys() != self._names):
            raise ValueError(
                "The objective's count has to have the same terms for each micro-batch."
            )
        with window.ranks.average_gradients(False):
            sums = window.trained.follow(window.trial_forward(batch))
            if window.ranks.size > 1 and window.trained.has_outside_parameters and not self._passes:
                # A DDP of their own would average gradients of different provisional counts.
                self._looks_ahead = True
                self._kept.append(_copy_of(batch))
                return
            self._is_spoiled = True  # until backward has gone through
            window.note(batch, sums)
            window.add_counts(counts)
            if not self._passes and (earlier := window.trained.earlier_gradients()):
                self._earlier = earlier  # which the window's factor must not reach
                window.trained.clear_gradients()
            self._backward(window, sums, window.counts(batch))
            self._is_spoiled = False
        found = ((each, each.grad) for each in window.trained)
        self._witness = next(
            ((p, g, _torch.version_of(g)) for p, g in found if g is not None), None
        )

    def finish(self) -> WindowResult:
        """Ends the window, and leaves its gradient in `.grad`.

        Every rank calls this, also one that was given no micro-batch.

        Returns:
            A `WindowResult` with the window's mean loss.

        Raises:
            ValueError: As for `add`.
        """
        self._require_an_intact_gradient()
        window = self._window if self._window is not None else self._open_window()
        provisional, kept, earlier = self._provisional, self._kept, self._earlier
        self._start()
        if provisional is None:
            return self._run(kept)
        (name,), counts = self._names, window.global_counts()
        # DDP averages: × ranks makes that a sum.
        factor = provisional * window.ranks.size / counts[name]
        window.scale_gradients(torch.where(counts[name] == 0, 0.0, factor))
        window.fp32_sums.put_back()
        add_back(earlier)
        window.ranks.idle_pass(syncs=True)
        return window.result()

    def _start(self) -> None:
        self._window, self._provisional, self._kept = None, None, []
        self._passes, self._witness, self._earlier = 0, None, {}

    def _open_window(self) -> Window:
        window = Window(self._model, [], self._objective, self._scaler, self._group, is_open=True)
        if not window.ranks.is_sharded:
            # DDP's first forward pass makes collectives, and would again if it raised.
            window.ranks.idle_pass(syncs=False)
        return window

    def _backward(self, window: Window, sums: Terms, counts: Terms) -> None:
        ((name, count),) = counts.items()
        self._names, self._passes = {name}, self._passes + 1
        if needs_fp32_sums(self._passes):
            window.fp32_sums.take_all()
        self._provisional = self._count_to_divide_by(window, count)
        window.backward(mean_loss(sums, {name: self._provisional}))

    def _run(self, micro_batches: list[Any]) -> WindowResult:
        window = Window(
            self._model, micro_batches, self._objective, self._scaler, self._group, may_recut=True
        )
        global_counts = window.global_counts()
        for batch, syncs in window:
            with window.ranks.average_gradients(syncs):
                window.backward(mean_loss(window.forward(batch), global_counts) * window.ranks.size)
        return window.result()

    def _count_to_divide_by(self, window: Window, count: Tensor) -> Tensor:
        if self._provisional is None:
            return count
        if self._scaler is None or not self._scaler.is_enabled():
            return torch.where(self._provisional == 0, count, self._provisional)
        # In fp16 a small first count would overflow, so it is the count so far.
        so_far = self._provisional + count
        window.scale_gradients(torch.where(so_far == 0, 0.0, self._provisional / so_far))
        return so_far

    def _require_an_intact_gradient(self) -> None:
        if self._is_spoiled:
            raise ValueError(
                "An earlier micro-batch raised during backward, so only a part of its gradient "
                f"was added. {_START_AGAIN} with_oom_backoff does that when memory runs out."
            )
        if self._witness is not None:
            parameter, gradient, version = self._witness
            if parameter.grad is not gradient or _torch.version_of(gradient) != version:
                raise ValueError(
                    "The gradients were changed or cleared inside the window, whose counts no "
                    f"longer fit them. Touch them only after finish(). {_START_AGAIN}"
                )


def _copy_of(batch: Any) -> Any:
    """A loader may reuse its buffers. A tensor that asks for a gradient stays in its graph."""
    tensors = (each for each in values_in(batch) if isinstance(each, Tensor))
    return copy.deepcopy(batch, {id(each): each.clone() for each in tensors if each.requires_grad})
