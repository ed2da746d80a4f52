"""Counts a scheduler's steps, and runs it ahead at the pace that the script has kept."""

from __future__ import annotations

import contextlib
import time
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from .patching import Function, around, around_each_override
from .windows import Window, window_of

_FEWEST_AHEAD, _STEPS_AHEAD, _AHEAD_S = 1000, 20_000, 0.3
_depth = [0]  # schedulers step themselves when they are made, and each other


def install() -> None:
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):
        around(getattr(lr_scheduler, name), "__init__")(_make)


def rates_of(optimizer: Any) -> list[float | None]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if each is None else float(each) for each in rates]


def outlook(window: Window, pace: int) -> Tensor:
    """The rates of the steps to come, a row for each. It uses the schedulers up."""
    rates: list[list[float]] = []
    rounds = pace // len(window.schedulers) if window.schedulers else 0
    deadline = time.monotonic() + _AHEAD_S
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # some raise at their end
        warnings.simplefilter("ignore")
        while rounds and len(rates) < _STEPS_AHEAD:
            for scheduler in window.schedulers * rounds:
                scheduler.step()
            rates.append([rate or 0.0 for rate in rates_of(window.optimizer())])
            if len(rates) > _FEWEST_AHEAD and time.monotonic() > deadline:
                break
    return torch.tensor(rates, dtype=torch.float64, device="cpu")


def _nested(original: Function, *args: Any, **kwargs: Any) -> Any:
    _depth[0] += 1
    try:
        return original(*args, **kwargs)
    finally:
        _depth[0] -= 1


def _make(original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    around_each_override(type(scheduler), "step", _step)
    _nested(original, scheduler, *args, **kwargs)


def _step(original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = getattr(scheduler, "optimizer", None)
    window = window_of(optimizer) or window_of(getattr(optimizer, "optimizer", None))
    if window is not None and not _depth[0]:
        window.scheduler_steps += 1
        # One that is told the epoch or a metric cannot be run ahead.
        if scheduler not in window.schedulers and not (args or kwargs):
            window.schedulers.append(scheduler)
    return _nested(original, scheduler, *args, **kwargs)
