"""What a strategy is given and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Sums = Tensor | Mapping[str, Tensor]
Counts = Tensor | float | Mapping[str, Tensor | float]

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Objective:
    """A loss kept as numerator and denominator, so that it can be added up over micro-batches.

    `loss(model, batch)` returns the summed loss, or `{term: sum}`. `count(batch)` returns what
    that sum is to be divided by, or `{term: count}`, without running the model.
    """

    loss: Callable[[Any, Any], Sums]
    count: Callable[[Any], Counts]


@dataclass(frozen=True)
class WindowResult:
    """`loss` is the mean over the whole window and all ranks: detached, unscaled, on the device."""

    loss: Tensor
