"""Large buffers that one micro-batch leaves to the next. On a CPU, new ones cost page faults."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor


class BufferPool:
    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised, and the caller's alone until it is left here again."""
        for position, each in enumerate(self._free):
            if (each.shape, each.dtype, each.device) == (shape, dtype, device):
                return self._free.pop(position)
        return torch.empty(shape, dtype=dtype, device=device)

    def leave(self, buffer: Tensor) -> None:
        self._free.append(buffer)


_current: ContextVar[BufferPool | None] = ContextVar("pool", default=None)


@contextmanager
def using_pool() -> Iterator[None]:
    token = _current.set(BufferPool())
    try:
        yield
    finally:
        _current.reset(token)


def current_pool() -> BufferPool:
    """Outside `using_pool`, one that nobody else will see."""
    return _current.get() or BufferPool()
