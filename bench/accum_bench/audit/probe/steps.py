"""Writes a record at an optimizer step, and takes the step with a rate of zero and a nudge.

The weights then stay the same in both runs, and every step can be compared like the first.
"""

from __future__ import annotations

import atexit
from typing import Any

import torch
from torch import Tensor

from . import progress, schedulers
from .forwards import parameter_names
from .halt import write, write_summary
from .nudges import nudge
from .passes import note_a_step
from .patches import Function, argument, around, around_each_override, with_argument
from .position import position, rank_and_ranks
from .settings import settings
from .windows import Window, open_window, state_now, stepped, window_of

_stepping: list[tuple[Window, dict[str, Any]]] = []  # the outermost step, and its record so far


def install() -> None:
    around(torch.optim.Optimizer, "__init__")(_make)
    around(torch.amp.GradScaler, "step")(_step_unless_overflowed)
    schedulers.install()
    atexit.register(write_summary)  # of a script that ends by itself


def _make(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    # Before torch adds the step's hooks, so that the record has what they did.
    around_each_override(type(optimizer), "step", _step)
    original(optimizer, *args, **kwargs)
    open_window(optimizer)
    position.has_optimizer = True


def _step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (window := window_of(optimizer)) is None:
        return original(optimizer, *args, **kwargs)
    if _stepping:
        outer, record = _stepping[0]
        if window is not outer:
            window.is_inner = True
        elif record:  # a subclass may have worked on the gradient before it called this
            record.update(_gradients(window))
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
    """Empty for a step that gets none."""
    optimizer = window.optimizer()
    window.settings.append(schedulers.settings_of(optimizer))
    if not progress.is_recorded(window):
        return {}
    parameters, at_start = window.parameters(), window.at_start or {}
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
        "rates": window.settings[-1]["lr"],
        "kinds": [f"{each.__module__}.{each.__name__}" for each in type(optimizer).__mro__],
        "skipped_steps": settings().skipped_steps,
        "unused_rows": position.unused_rows,
        "weights_at_start": _stored(at_start.get("weights")),
        "states": [at_start["state"], state_now()] if at_start else [],
    }


def _finish(window: Window, record: dict[str, Any]) -> None:
    if window.number is None:
        window.number = len(stepped)
        stepped.append(window)
    window.steps += 1
    position.steps += window.number == 0
    window.paces.append(window.scheduler_steps)
    window.scheduler_steps = position.unused_rows = 0
    if record:
        rank, ranks = rank_and_ranks()
        record.update(optimizer=window.number, number=window.steps, rank=rank, ranks=ranks)
        write(f"{window.number}-{window.steps}-{rank}.pt", record | {"pace": window.paces[-1]})
    if window.steps.bit_count() == 1 or window.steps <= settings().steps:
        nudge(window)
    if window.steps == settings().steps:  # in case the script is killed
        write_summary(runs_ahead=False)
    window.start()
    note_a_step()
    progress.after_a_step(window)
