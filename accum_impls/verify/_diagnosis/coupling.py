"""Finds the first layer in which rows interact."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from accum_impls._batches.rows import take_rows
from accum_impls._containers import tensors_in
from accum_impls.verify._layout import rows_in
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Twin

_Sketches = list[tuple[torch.Size, torch.Tensor]]


def coupling_layer(twin: Twin, batch: Any) -> str | None:
    """The first layer that puts out a mix of rows, and was not given one. The model itself is "".

    For rows a and b that never meet, f(a, b) + f(b, a) = f(a, a) + f(b, b). That holds for every
    number in a tensor, wherever its batch dimension is.
    """
    rows = rows_in(batch) or 0
    if rows < 2:
        return None
    a, b = [0], [rows - 1]
    if rows >= 4:  # a spread within each half, for layers that divide by one
        a, b = [0, 1], [rows - 2, rows - 1]
    try:
        runs = [_trace(twin, take_rows(batch, order)) for order in (a + b, b + a, a + a, b + b)]
    except Exception:  # these rows may not make a batch, and the name is only an extra
        return None
    inputs, outputs = zip(*runs, strict=True)
    tolerance = min(100 * twin.subject.noise, 0.1)
    for name in outputs[0]:
        # An expert's tokens come in another order each time, which only looks like a mix.
        given = _are_mixed([run[name] for run in inputs], tolerance)
        if given is False and _are_mixed([run[name] for run in outputs], tolerance):
            return name
    return None


def _are_mixed(runs: list[_Sketches], tolerance: float) -> bool | None:
    """None if the four runs' tensors do not line up."""
    if len({tuple(shape for shape, _ in run) for run in runs}) > 1:
        return None
    return any(
        (ab + ba - aa - bb).norm() > tolerance * ab.norm()
        for (_, ab), (_, ba), (_, aa), (_, bb) in zip(*runs, strict=True)
    )


def _trace(twin: Twin, batch: Any) -> tuple[dict[str, _Sketches], dict[str, _Sketches]]:
    """Each layer's inputs and outputs. An inner layer's outputs come before its block's."""
    inputs: dict[str, _Sketches] = defaultdict(list)
    outputs: dict[str, _Sketches] = defaultdict(list)

    def sketches(name: str, value: Any) -> _Sketches:
        return [
            (tensor.shape, sketch({name: tensor.nan_to_num(0, 0, 0)}))
            for tensor in tensors_in(value)
            # A model's own mean loss does not add up over rows, and is not meant to.
            if tensor.is_floating_point() and (tensor.ndim or name)
        ]

    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[name] += sketches(name, (args, kwargs))

    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs[name] += sketches(name, output)

    with ExitStack() as hooks, twin.running(), torch.no_grad():
        for name, module in twin.model.named_modules():
            hook = module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            hooks.enter_context(hook)
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        twin.sums(batch)
    return inputs, outputs
