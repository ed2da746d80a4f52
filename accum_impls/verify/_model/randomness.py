"""Turning dropout off, and controlling what randomness is left."""

import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls.verify._model.interception import Call

_DROPPING_LAYER = re.compile(r"Drop(out|Path|Connect|Block)|StochasticDepth")
_DROPOUTS = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
    torch.dropout,
}
_POSITION_OF_RATE = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


def switch_off_dropout(model: nn.Module) -> nn.Module:
    """Not model.eval(), which would also hide BatchNorm and a router's balance loss."""
    for module in model.modules():
        if _DROPPING_LAYER.search(type(module).__name__) and not list(module.parameters()):
            module.training = False
        elif isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    return model


def without_dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """A rewrite for `Intercepting`, for dropout that is a function call and not a layer."""
    if func in _DROPOUTS:
        return _unchanged, args, kwargs
    if (position := _POSITION_OF_RATE.get(func)) is None:
        return func, args, kwargs
    if len(args) > position:
        return func, (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return func, args, kwargs | {"dropout_p": 0.0}


def reseed(seed: int, device: torch.device) -> None:
    """Only the generators that `keeping_random_state` restores."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _unchanged(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input
