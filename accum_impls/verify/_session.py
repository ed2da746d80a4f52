"""Runs the strategy on a twin, window after window, and reads what it left on every rank."""

import math
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_impls._objective import Objective
from accum_impls.verify._comparison import Comparison, compare
from accum_impls.verify._errors import (
    NOT_THE_COPY,
    RanksStuckError,
    StrategyRaisedError,
    UnusableError,
    quote,
)
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.float64 import counting_in_float64
from accum_impls.verify._model.outside_tensors import named
from accum_impls.verify._precision import (
    FIRST_SCALE,
    Gradient,
    autocast,
    dense_gradient,
    gradient_of,
)
from accum_impls.verify._signatures import name_of
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Twin
from accum_impls.verify._watchdog import nccl_watchdog

_STUCK = re.compile(r"timed out|timeout|connection (closed|reset)|DistBackendError", re.IGNORECASE)


@dataclass(frozen=True)
class Observation:
    comparison: Comparison  # of the worst rank
    sketches: list[Tensor]  # one a rank


class Session:
    """One wrapped twin through its windows, so that whatever a strategy carries over shows."""

    def __init__(self, twin: Twin) -> None:
        self.twin, self._subject = twin, twin.subject
        self.loss_scale = FIRST_SCALE if self._subject.with_scaler else 1.0
        self._windows = 0
        self._shapes = _trainable_shapes(twin.model)
        wrapped = self._subject.wrap(twin.model) if self._subject.wrap else None
        self._wrapped = twin.model if wrapped is None else wrapped
        if [*_trainable_shapes(twin.model).values()] != [*self._shapes.values()]:
            raise UnusableError(
                "wrap changed the model's parameters, as FSDP1 does. Use DDP or fully_shard."
            )

    def observe(self, layout: Layout, oracle: Gradient) -> Observation:
        gradient = self.accumulate(layout)
        own = compare(gradient, oracle, self.loss_scale), sketch(gradient) / self.loss_scale
        comparisons, sketches = zip(*self._subject.control.gather(own), strict=True)
        return Observation(max(comparisons, key=lambda each: each.error), list(sketches))

    def observe_without_overflow(self, layout: Layout, oracle: Gradient) -> Observation:
        """In fp16 an overflow is ordinary: the scale is lowered and the window repeated."""
        while True:
            observation = self.observe(layout, oracle)
            if math.isfinite(observation.comparison.error) or self.loss_scale <= 1:
                return observation
            self.loss_scale /= 4

    def accumulate(self, layout: Layout) -> Gradient:
        """What the strategy leaves in `.grad`, still multiplied by the loss scale."""
        subject, twin = self._subject, self.twin
        # A caller may clear gradients either way.
        twin.model.zero_grad(set_to_none=self._windows % 2 == 0)
        self._windows += 1
        pieces = [twin.own(piece) for piece in layout.by_rank[subject.control.rank]]
        count = subject.objective.count
        objective = Objective(self._loss, counting_in_float64(count) if twin.widening else count)
        options = {}
        if subject.with_scaler:
            options["scaler"] = GradScaler(subject.device.type, init_scale=self.loss_scale)
        problem = None
        try:
            with self._watchdog(), twin.running(), self._autocast(subject.autocast_around_window):
                subject.strategy(self._wrapped, pieces, objective, **options)
                outside = {name: dense_gradient(p) for name, p in named(subject.outside).items()}
        except (Exception, SystemExit) as error:
            problem = error
        self._raise_on_all_ranks(problem)
        return dict(zip(self._shapes, gradient_of(twin.model).values(), strict=True)) | outside

    def _watchdog(self) -> AbstractContextManager[None]:
        subject = self._subject
        return nccl_watchdog(subject.device) if subject.control.size > 1 else nullcontext()

    def _loss(self, model: nn.Module, batch: Any) -> Any:
        if not self._subject.autocast_around_window:
            torch.clear_autocast_cache()  # as leaving autocast does, unless the caller holds one
        with self._autocast(not self._subject.autocast_around_window):
            return self.twin.call(self._subject.objective.loss, model, batch)

    def _autocast(self, is_here: bool) -> AbstractContextManager[Any]:
        return autocast(self.twin.autocast if is_here else "fp32", self._subject.device)

    def _raise_on_all_ranks(self, problem: BaseException | None) -> None:
        control = self._subject.control
        texts = control.gather(None if problem is None else quote(problem))
        if any(NOT_THE_COPY in text for text in texts if text):
            raise UnusableError(NOT_THE_COPY) from problem
        raised = {rank: text for rank, text in enumerate(texts) if text}
        for rank, text in raised.items():
            if control.size == 1 or not _STUCK.search(text):
                where = f" on rank {rank}" if control.size > 1 else ""
                name = name_of(self._subject.strategy)
                raise StrategyRaisedError(f"{name}{where} raised {text}") from problem
        if raised:
            raise RanksStuckError(f"Rank {min(raised)} waited in vain for the others.") from problem


def _trainable_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
