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

    Attributes:
        loss: A function of `(model, batch)` that returns the summed loss, or `{term: sum}`.
        count: A function of the batch that returns what that sum is to be divided by, as a number
            or a tensor, or `{term: count}`. It does not run the model.
    """

    loss: Callable[[Any, Any], Sums]
    count: Callable[[Any], Counts]


@dataclass(frozen=True)
class WholeBatchObjective:
    """A loss in which rows meet, kept apart from the work that each row does alone.

    Attributes:
        encode: A function of `(model, batch)` that returns a tensor, or a tuple or dict of tensors.
        loss: A function that gets the encodings of all micro-batches and ranks, joined along their
            first dimension. It returns the loss itself, and not a sum.
    """

    encode: Callable[[Any, Any], Any]
    loss: Callable[[Any], Tensor]


@dataclass(frozen=True)
class WindowResult:
    """What a strategy returns.

    Attributes:
        loss: The mean over the whole window and all ranks. It is a detached tensor on the model's
            device, without a GradScaler's factor.
    """

    loss: Tensor
