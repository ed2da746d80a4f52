"""Moves the weights in place of an update, and in the same way in both runs.

At the initial weights a KL penalty, LoRA's A and whatever lies behind a layer of zeros have no
gradient, and an EMA has nothing to follow. Real updates would do too, but they would turn rounding
into different weights, and only the first step could be compared.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .position import key_of
from .sketch import own_part
from .windows import Window

_SHARE = 0.1  # of a parameter's typical size
_SIZE_OF_ZEROS = 0.1
_PERIOD = 100_003  # a prime, so that the rows of a matrix do not repeat
_real_randn = torch.randn  # this module is imported before anything is replaced


def nudge(window: Window) -> None:
    """Takes back the last nudge, so that the weights stay near the initial ones."""
    with torch.no_grad():
        for key, parameter in window.parameters().items():
            if not (parameter.is_floating_point() and parameter.numel()):
                continue
            if key not in window.nudges:
                window.nudges[key] = (_size_for(parameter), 0)
            size, made = window.nudges[key]
            if made:
                _add(parameter, key_of(window.number, key, made), -size)
            _add(parameter, key_of(window.number, key, made + 1), size)
            window.nudges[key] = (size, made + 1)


def _size_for(parameter: Any) -> float:
    norm = torch.linalg.vector_norm(parameter.detach())
    norm = norm.full_tensor() if hasattr(norm, "placements") else norm
    typical = norm.item() / math.sqrt(parameter.numel())
    if not math.isfinite(typical):
        return 0.0
    if parameter.dim() > 1:  # a policy's last layer starts far below its trained size
        typical = max(typical, parameter.shape[1:].numel() ** -0.5 / 2)
    # A power of two, since a sharded norm rounds differently. No usual size lies at the edge.
    return _SHARE * 2.0 ** math.floor(math.log2(typical or _SIZE_OF_ZEROS) + 0.37)


def _add(parameter: Any, seed: int, size: float) -> None:
    """By the element's place in the whole parameter, however that is sharded."""
    local, start, groups = own_part(parameter.detach())
    table = _table(local.device).roll(-((seed + start) % _PERIOD))
    noise = table.repeat(local.numel() // _PERIOD + 1)[: local.numel()].view(local.shape)
    if groups or not hasattr(parameter, "placements"):
        local.add_(noise, alpha=size)
    else:
        from torch.distributed.tensor import distribute_tensor

        shards = distribute_tensor(noise, parameter.device_mesh, parameter.placements)
        parameter.add_(shards, alpha=size)


@cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = _real_randn(_PERIOD, generator=generator, device="cpu", dtype=torch.float32)
    return values.clamp(-3, 3).to(device)  # a positive scale stays positive
