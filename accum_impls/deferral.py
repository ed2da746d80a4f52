"""Lets a wrapper around a strategy act between a window's last backward pass and its sync."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from accum_impls.parallel import Ranks


@dataclass
class Deferral:
    """While one is current, a window makes no collective from `begin` until `end`."""

    before_sync: Callable[[Ranks | None], None]
    on_restart: Callable[[], None]
    outer: "Deferral | None"
    ranks: Ranks | None = None  # set while the ranks work apart

    def restart(self) -> None:
        self.on_restart()
        if self.outer is not None:
            self.outer.restart()

    def begin(self, ranks: Ranks) -> None:
        self.ranks = ranks
        if self.outer is not None:
            self.outer.begin(ranks)

    def end(self) -> None:
        self.before_sync(self.ranks)
        self.ranks = None
        if self.outer is not None:
            self.outer.end()


_current: ContextVar[Deferral | None] = ContextVar("deferral", default=None)
current_deferral = _current.get


@contextmanager
def deferring_sync(
    before_sync: Callable[[Ranks | None], None], on_restart: Callable[[], None] = lambda: None
) -> Iterator[Deferral]:
    deferral = Deferral(before_sync, on_restart, _current.get())
    token = _current.set(deferral)
    try:
        yield deferral
    finally:
        _current.reset(token)
