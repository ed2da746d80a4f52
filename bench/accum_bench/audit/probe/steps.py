"""Writes a record at each optimizer step, and takes the step with a rate of zero.

The weights then stay the same in both runs, and every step can be compared like the first.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch
from torch import Tensor

from . import schedulers
from .forwards import parameter_names
from .passes import note_a_step
from .patching import Function, argument, around, around_each_override, with_argument
from .position import position, rank_and_ranks
from .settings import RECORDS, settings
from .stopping import stop_if_enough
from .windows import Window, open_window, window_of

_numbers = itertools.count()
_stepping: list[tuple[Window, dict[str, Any]]] = []  # the outermost step, and its record so far
_scheduler_steps_before: dict[int, int] = {}


def install() -> None:
    around(torch.optim.Optimizer, "__init__")(_make)
    around(torch.amp.GradScaler, "step")(_step_unless_overflowed)
    schedulers.install()


def _make(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    around_each_override(type(optimizer), "step", _step)
    open_window(optimizer)
    position.has_optimizer = True


def _step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (window := window_of(optimizer)) is None:
        return original(optimizer, *args, **kwargs)
    if _stepping:
        outer, record = _stepping[0]
        if window is outer:  # a subclass may have worked on the gradient before it called this
            record.update(_gradients(window))
        else:
            window.is_inner = True
        return _with_rate_zero(original, optimizer, args, kwargs)
    if callable(closure := argument(args, kwargs, 0, "closure", None)):
        with torch.enable_grad():  # Lightning runs the last micro-batch in here
            loss = closure()
        args, kwargs = with_argument(args, kwargs, 0, "closure", lambda: loss)
    record = _record_of(window)
    _stepping.append((window, record))
    try:
        result = _with_rate_zero(original, optimizer, args, kwargs)
    finally:
        _stepping.clear()
    _finish(window, record)
    return result


def _step_unless_overflowed(
    original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """In fp32 only a fault overflows, and the step that the scaler skips is the one to see."""
    window = window_of(optimizer)
    before = window.steps if window else 0
    result = original(scaler, optimizer, *args, **kwargs)
    if window is not None and window.steps == before:
        _finish(window, _record_of(window))
    return result


def _with_rate_zero(original: Function, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    groups = optimizer.param_groups
    rates = [group.get("lr") for group in groups]
    if any(rate is None for rate in rates):  # it would choose a rate of its own
        return None
    for group in groups:
        group["lr"] = group["lr"] * 0
    try:
        return original(optimizer, *args, **kwargs)
    finally:
        for number, group in enumerate(groups):
            group["lr"] = rates[number]


def _gradients(window: Window) -> dict[str, Any]:
    # A fused optimizer is handed gradients that are still scaled.
    scale = getattr(window.optimizer(), "grad_scale", None)
    folded, factor = window.gradients(), 1.0 if scale is None else float(scale)
    return {"at_step": _stored(folded / factor), "norm": folded[:, -1].sum().sqrt().item() / factor}


def _stored(folded: Tensor | None) -> Tensor | None:
    """Without the squared norm, and in fp32. Tensor.float is not used, since it may be widened."""
    if folded is None:
        return None
    return torch.empty_like(folded[..., :-1], dtype=torch.float32).copy_(folded[..., :-1])


def _record_of(window: Window) -> dict[str, Any]:
    parameters = window.parameters()
    reached = [each for each in window.passes if each["arrived"]] or window.passes
    return {
        **_gradients(window),
        "rewrites": window.rewrites(),
        "before_clipping": _stored(window.before_clipping),
        "clips": window.clips,
        "weights": _stored(window.weights()),
        "names": [parameter_names.get(id(v), f"parameter {key}") for key, v in parameters.items()],
        "sizes": [each.numel() for each in parameters.values()],
        "passes": [{**each, "sketch": _stored(each["sketch"])} for each in reached],
        "late_noise": position.late_noise,
        "rates": schedulers.rates_of(window.optimizer()),
    }


def _finish(window: Window, record: dict[str, Any]) -> None:
    if window.number is None:
        window.number = next(_numbers)
    window.steps += 1
    position.steps += window.number == 0
    pace = window.scheduler_steps - _scheduler_steps_before.get(window.number, 0)
    _scheduler_steps_before[window.number] = window.scheduler_steps
    if window.steps <= settings().steps:
        is_last = window.steps == settings().steps > 1
        rank, ranks = rank_and_ranks()
        record.update(optimizer=window.number, number=window.steps, rank=rank, ranks=ranks)
        record.update(pace=pace, outlook=schedulers.outlook(window, pace if is_last else 0))
        name = f"{window.number}-{window.steps}-{rank}"
        unfinished = os.path.join(settings().folder, RECORDS, f"{name}-{os.getpid()}.part")
        torch.save(record, unfinished)
        os.replace(unfinished, os.path.join(settings().folder, RECORDS, f"{name}.pt"))
    window.start()
    note_a_step()
    stop_if_enough()
