"""Records what each backward pass adds on this rank, and each clipping."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .fingerprints import tensors_in
from .forwards import end_forward_passes, note_start
from .halt import stop
from .losses import read_terms
from .patches import Function, argument, around, on_import, with_argument
from .position import being, position
from .settings import settings
from .sketch import fold
from .windows import Window, windows

_CLIPS = {
    "clip_grad_norm_": "max_norm",
    "clip_grads_with_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
}
_MOST_SKETCHES = 128  # in a step's record

_fsdp_parameters: list[Any] = []
_passes_since_a_step = [0]


def install() -> None:
    around(torch.autograd, "backward", "grad")(_backward)
    for name, limit in _CLIPS.items():
        around(torch.nn.utils, name)(partial(_clip, limit))
        if hasattr(torch.nn.utils.clip_grad, name):
            setattr(torch.nn.utils.clip_grad, name, getattr(torch.nn.utils, name))
    on_import("torch.distributed.fsdp._fully_shard._fsdp_param", _watch_fsdp2)


def note_a_step() -> None:
    _passes_since_a_step[0] = 0


def _watch_fsdp2(module: Any) -> None:
    @around(module.FSDPParam, "__init__")
    def register(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _fsdp_parameters.append(weakref.ref(self))


def _unsharded() -> dict[int, Tensor]:
    """Under FSDP2 the gradient arrives at a gathered twin of the optimizer's parameter."""
    living = (each() for each in _fsdp_parameters)
    gathered = (each for each in living if hasattr(each, "_unsharded_param"))
    return {id(each.sharded_param): each._unsharded_param for each in gathered}


def _backward(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_nested = position.running_pass is not None or position.in_forward
    if is_nested or (original.__name__ == "grad" and kwargs.get("create_graph")):
        return original(*args, **kwargs)
    _passes_since_a_step[0] += 1
    if _passes_since_a_step[0] > 50 * settings().accum_steps + 200:
        stop("stuck")
    end_forward_passes()
    if not position.is_watched:
        return original(*args, **kwargs)
    note_start()
    roots = [
        each for _, each in tensors_in([*args[:1], kwargs.get("tensors"), kwargs.get("outputs")])
    ]
    seen: dict[str, Any] = {"forwards": [], "targets": []}
    seen["terms"] = [term for root in roots for term in read_terms(root)]
    unsharded, handles = _unsharded(), []
    watched = [(each, each.holds_a_gradient(), list[Tensor]()) for each in windows()]
    for window, _, folds in watched:
        for key, parameter in window.parameters().items():
            if (leaf := unsharded.get(id(parameter), parameter)).requires_grad:
                handles.append(leaf.register_hook(_folding_into(folds, key, window.buckets)))
    try:
        with being(running_pass=seen):
            result = original(*args, **kwargs)
    finally:
        for handle in handles:
            handle.remove()
    for window, found_a_gradient, folds in watched:
        _add_pass(window, {**seen, "found_a_gradient": found_a_gradient}, folds)
    return result


def _folding_into(folds: list[Tensor], key: int, buckets: int) -> Callable[[Any], None]:
    def hook(gradient: Any) -> None:
        if gradient is not None and not hasattr(gradient, "placements"):
            folds.append(fold(gradient, key, buckets))

    return hook


def _add_pass(window: Window, seen: dict[str, Any], folds: list[Tensor]) -> None:
    sketch = None
    if folds and len(window.passes) < _MOST_SKETCHES:
        sketch = torch.stack([each.to(folds[0]) for each in folds]).double().sum(0).cpu()
    window.passes.append({**seen, "arrived": bool(folds), "sketch": sketch})
    if folds:
        window.before_clipping = None
        window.choose_witness()


def _clip(limit_name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    limit = float(argument(args, kwargs, 1, limit_name, math.inf))
    if not (math.isfinite(limit) and position.is_watched):  # infinity is the way to log a norm
        return original(*args, **kwargs)
    given = argument(args, kwargs, 0, "parameters", ())
    parameters = [given] if isinstance(given, Tensor) else list(given)
    args, kwargs = with_argument(args, kwargs, 0, "parameters", parameters)
    clipped = set(map(id, parameters))
    touched = [each for each in windows() if clipped & set(map(id, each.parameters().values()))]
    before = [window.gradients() for window in touched]
    result = original(*args, **kwargs)
    for number, window in enumerate(touched):
        if window.before_clipping is None:
            window.before_clipping = before[number]
        after = window.gradients()
        bites = not torch.equal(after, before[number])
        passes = sum(each["arrived"] for each in window.passes)
        clip = {"after_passes": passes, "limit": limit, "bites": bites}
        window.clips.append(clip | {"norm": after[:, -1].sum().sqrt().item()})
    return result
