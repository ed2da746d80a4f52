"""Lets a wrapper around a strategy act between a window's last backward pass and its sync."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from accum_impls._core.parallel import Ranks


@dataclass
class Deferral:
    """While one is current, a window makes no collective from `begin` until `end`."""

    before_sync: Callable[[Ranks | None], None]
    ranks: Ranks | None = None  # set while the ranks work apart

    def begin(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def end(self) -> None:
        self.before_sync(self.ranks)
        self.ranks = None


_current: ContextVar[Deferral | None] = ContextVar("deferral", default=None)
current_deferral = _current.get


@contextmanager
def deferring_sync(before_sync: Callable[[Ranks | None], None]) -> Iterator[Deferral]:
    token = _current.set(deferral := Deferral(before_sync))
    try:
        yield deferral
    finally:
        _current.reset(token)
