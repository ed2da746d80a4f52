"""Gives each line that draws from `random` or `numpy.random` a stream of its own.

One line's draws then run on from micro-batch to micro-batch as they would in one large batch,
whatever other lines draw in between.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

from ..patches import Function, around, on_import
from ..position import key_of, place_of_call, position

_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_OF_INDICES = {"randint", "randrange", "choice", "choices", "sample", "integers"}


def install() -> None:
    on_import("random", lambda module: _split_streams(module, module.Random))
    on_import("numpy.random", _enter_numpy)


def _enter_numpy(module: Any) -> None:
    _split_streams(module, module.RandomState)
    unseeded = itertools.count()

    class Watched(module.Generator):
        def __getattribute__(self, name: str) -> Any:
            position.note_draw()
            position.draws_indices |= name in _OF_INDICES
            return super().__getattribute__(name)

    @around(module, "default_rng")
    def default_rng(original: Function, seed: Any = None) -> Any:
        made = original(next(unseeded) if seed is None else seed)
        return made if made is seed else Watched(made.bit_generator)


def _split_streams(module: Any, new_stream: type) -> None:
    streams: dict[Any, Any] = {}
    seeds = [0]
    module.seed(0)

    @around(module, "seed")
    def seed(original: Function, *args: Any, **kwargs: Any) -> None:
        value = next((each for each in (*args, *kwargs.values()) if each is not None), 0)
        seeds[0] = value
        streams.clear()
        position.sample_streams.clear()
        original(value)

    def draw(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not (position.has_optimizer or position.in_loader):
            return original(*args, **kwargs)
        position.note_draw()
        position.draws_indices |= original.__name__ in _OF_INDICES
        if original.__name__ in ("shuffle", "permutation") and args:
            position.note_shuffle(len(args[0]) if hasattr(args[0], "__len__") else int(args[0]))
        # Evaluation takes other numbers of rows in the two runs.
        key = (module.__name__, place_of_call(), sys.modules["torch"].is_grad_enabled())
        own = streams if position.sample is None else position.sample_streams
        if key not in own:
            origin = seeds[0] if position.sample is None else position.sample
            own[key] = new_stream(key_of(key, origin))
        return getattr(own[key], original.__name__)(*args, **kwargs)

    for name in set(module.__all__) - _NOT_DRAWS:
        if hasattr(new_stream, name) and hasattr(new_stream, getattr(module, name).__name__):
            around(module, name)(draw)
