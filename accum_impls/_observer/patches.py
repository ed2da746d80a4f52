"""Replacing functions for as long as the observer is on."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._is_on = True

    def around(self, owner: Any, name: str, replacement: Function) -> None:
        """Puts `replacement(original, ...)` in that place, once."""
        if (owner, name) in self._made or (found := vars(owner).get(name)) is None:
            return
        original = found.__func__ if isinstance(found, classmethod) else found

        @functools.wraps(original)
        def joined(*args: Any, **kwargs: Any) -> Any:
            if self._is_on:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        placed = classmethod(joined) if isinstance(found, classmethod) else joined
        self._made[owner, name] = found, placed
        setattr(owner, name, placed)

    def undo(self) -> None:
        """One that the script has imported or wrapped meanwhile stays, and does nothing more."""
        self._is_on = False
        for (owner, name), (found, placed) in self._made.items():
            if vars(owner).get(name) is placed:
                setattr(owner, name, found)
        self._made.clear()
