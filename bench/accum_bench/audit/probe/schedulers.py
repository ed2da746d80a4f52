"""Counts a scheduler's steps, and runs it ahead at the pace that the script has kept."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

from torch.optim import lr_scheduler

from .patching import Function, around, around_each_override
from .windows import Window, window_of

_LOOK_AHEAD = (10, 30, 100, 300, 1000)
_depth = [0]  # schedulers step themselves when they are made, and each other


def install() -> None:
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):
        around(getattr(lr_scheduler, name), "__init__")(_make)


def rates_of(optimizer: Any) -> list[float | None]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if each is None else float(each) for each in rates]


def outlook(window: Window, pace: int) -> dict[int, list[float | None]]:
    """The rates so many optimizer steps from now. It uses the schedulers up."""
    rates, rounds = {}, pace // max(len(window.schedulers), 1)
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # some end, or need a metric
        warnings.simplefilter("ignore")
        for step in range(1, _LOOK_AHEAD[-1] + 1 if pace else 0):
            for scheduler in window.schedulers * rounds:
                scheduler.step()
            if step in _LOOK_AHEAD:
                rates[step] = rates_of(window.optimizer())
    return rates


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
        if scheduler not in window.schedulers:
            window.schedulers.append(scheduler)
    return _nested(original, scheduler, *args, **kwargs)
