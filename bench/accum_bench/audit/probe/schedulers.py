"""An optimizer's settings, step by step. A scheduler is run ahead at the script's own pace."""

from __future__ import annotations

import contextlib
import time
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from .patches import Function, around, around_each_override
from .windows import Window, window_of

_FEWEST_AHEAD, _STEPS_AHEAD, _AHEAD_S = 1000, 20_000, 0.3
_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "betas", "eps", "alpha", "rho")
_depth = [0]  # schedulers step themselves when they are made, and each other


def install() -> None:
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):
        around(getattr(lr_scheduler, name), "__init__")(_make)


def settings_of(optimizer: Any) -> dict[str, list[float | None]]:
    """The numbers that shape an update, one for each group."""
    found: dict[str, list[float | None]] = {}
    for name in _SETTINGS:
        values = [group.get(name) for group in optimizer.param_groups]
        if name == "betas":
            for index in (0, 1):
                found[f"betas[{index}]"] = [_number(each and each[index]) for each in values]
        else:
            found[name] = [_number(each) for each in values]
    return found


def _number(value: Any) -> float | None:
    is_number = isinstance(value, (int, float)) or (isinstance(value, Tensor) and not value.dim())
    return float(value) if is_number else None


def curves(window: Window, runs_ahead: bool) -> dict[str, Tensor]:
    """Each setting's values, with a row for each step. Running ahead uses the schedulers up."""
    rows = {name: [each[name] for each in window.settings] for name in window.settings[0]}
    if runs_ahead and window.steps > 1:
        # One that is stepped after an epoch has no pace.
        rows["lr"] += _outlook(window, min(window.paces[1:][-2:]))
    groups = len(window.settings[0]["lr"])
    return {
        name: torch.tensor(
            [[value or 0.0 for value in row[:groups]] for row in values],
            dtype=torch.float64,
            device="cpu",
        )
        for name, values in rows.items()
    }


def _outlook(window: Window, pace: int) -> list[list[float | None]]:
    rates: list[list[float | None]] = []
    rounds = pace // len(window.schedulers) if window.schedulers else 0
    deadline = time.monotonic() + _AHEAD_S
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # some raise at their end
        warnings.simplefilter("ignore")
        optimizer: Any = window.optimizer()
        while rounds and len(rates) < _STEPS_AHEAD:
            if rates or window.scheduler_steps < pace:  # or the script has stepped them already
                for scheduler in window.schedulers * rounds:
                    scheduler.step()
            rates.append([_number(group.get("lr")) for group in optimizer.param_groups])
            if len(rates) > _FEWEST_AHEAD and time.monotonic() > deadline:
                break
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
        # One that is told the epoch or a metric cannot be run ahead.
        if scheduler not in window.schedulers and not (args or kwargs):
            window.schedulers.append(scheduler)
    return _nested(original, scheduler, *args, **kwargs)
