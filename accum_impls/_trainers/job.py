"""What each framework's file tells the accumulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from accum_impls._trainers.factors import Division
from accum_impls._trainers.reading import StatedCount

Count = Callable[[Any], Tensor | float]


@dataclass(frozen=True)
class Options:
    count: Count | None = None
    separate_terms: bool = False
    tuned: bool = False
    max_tokens: int | None = None


@dataclass(frozen=True)
class Job:
    """What the framework trains. Its ranks average their gradients."""

    models: Callable[[], list[nn.Module]]
    optimizers: Callable[[], list[Any]]
    ranks: int
    is_sharded: bool = False  # in a way that the models do not show

    def parameters(self) -> list[Tensor]:
        groups = (group for each in self.optimizers() for group in each.param_groups)
        found = [each for group in groups for each in group["params"]]
        found += (each for model in self.models() for each in model.parameters())
        return [each for each in dict.fromkeys(found) if each.requires_grad]

    def is_one_batch(self, division: Division) -> bool:
        return division.k == self.ranks == 1


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # None where it cannot be seen
    division: Division
    applied_later: float  # what the framework will still divide this loss by
    count: Tensor | float | None = None  # the loss's denominator, if that is known
    stated: StatedCount | None = None
    was_divided_by_one: bool = False  # by the framework
