"""Rotary embeddings whose frequencies follow the highest position in the batch.

With dynamic NTK scaling or LongRoPE, a micro-batch of short rows would get other frequencies than
it has in the full batch. So each call is shown one more position, the full batch's highest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._batches.trimming import highest_position, trim_of
from accum_impls._containers import map_tensors, members_of
from accum_impls._core.parallel import Ranks


def length_dependent_ropes(model: nn.Module) -> list[nn.Module]:
    """By transformers' own test. Some models have a `rope_type` for each kind of layer."""
    kinds = ((module, str(vars(module).get("rope_type"))) for module in model.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


class FullBatchRope:
    def __init__(self, ropes: list[nn.Module], micro_batches: list[Any], ranks: Ranks) -> None:
        self._ropes, self._highest = ropes, 0
        if ropes:
            own = max(map(_highest_before_trimming, micro_batches), default=0)
            self._highest = ranks.highest([own])[0] if ranks.size > 1 else own

    def gap_of(self, batch: Any) -> int:
        """How far the micro-batch's highest position lies below the full batch's."""
        highest = highest_position(batch) if self._ropes else None
        gap = 0 if highest is None else self._highest - highest
        if gap > 0 and _has_several_sequences(batch):
            raise ValueError(
                "This model's rotary embedding depends on the length of the batch, which is not "
                "known for each of a micro-batch's several sequences. Pad the whole batch, and "
                "cut it with split()."
            )
        return gap

    @contextmanager
    def closing(self, gap: int) -> Iterator[None]:
        """Goes around backward too, where a checkpointed block may call its embedding again."""
        with ExitStack() as hooks:
            for rope in self._ropes if gap > 0 else ():
                add = partial(_add_a_position, gap)
                hooks.enter_context(rope.register_forward_pre_hook(add, with_kwargs=True))
                hooks.enter_context(rope.register_forward_hook(_drop_the_position, prepend=True))
            yield


def _highest_before_trimming(batch: Any) -> int:
    record = trim_of(batch)
    return (highest_position(batch) or 0) if record is None else record.highest_position


def _has_several_sequences(batch: Any) -> bool:
    return sum("input_ids" in str(name) for name in members_of(batch) or ()) > 1


def _add_a_position(
    gap: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def longer(positions: Tensor) -> Tensor:
        return torch.cat([positions, (positions.max() + gap).expand_as(positions[..., :1])], -1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
    return (args[0], longer(args[1]), *args[2:]), kwargs


def _drop_the_position(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return map_tensors(lambda angles: angles[..., :-1, :], output)
