"""Weights away from the initial ones, at which parts of a loss often have no gradient yet.

A KL term against a frozen copy is at its minimum there, PPO clips nothing, and a layer of zeros,
such as LoRA's B, passes nothing back.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Large, since only logic is judged there and a ratio has to leave its clipping range. The second
# is for a loss that overflows with the first.
SIZES = (0.5, 0.02)
_SHARE_FOR_ZEROS = 0.2


def nudged(weights: Iterable[Tensor], size: float) -> Iterable[Tensor]:
    """The same on every rank and device. Each number keeps its sign, as a variance has to."""
    generator = torch.Generator().manual_seed(0)
    for weight in (each.detach() for each in weights):
        draws = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        step = draws.mul_(2 * size).sub_(size).to(weight)
        fan_in = max(1, math.prod(weight.shape[1:]))
        yield torch.where(weight == 0, step * (_SHARE_FOR_ZEROS / fan_in**0.5), weight * (1 + step))
