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
class WholeBatchObjective:
    """A loss in which rows meet, kept apart from the work that each row does alone.

    `encode(model, batch)` returns a tensor, or a tuple or dict of tensors. `loss(encoded)` gets
    those of all micro-batches and ranks, joined along their first dimension, and returns the loss.
    """

    encode: Callable[[Any, Any], Any]
    loss: Callable[[Any], Tensor]


@dataclass(frozen=True)
class WindowResult:
    """`loss` is the mean over the whole window and all ranks: detached, unscaled, on the device."""

    loss: Tensor
