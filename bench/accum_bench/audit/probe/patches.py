"""Replacing functions, also in modules that the script has yet to import."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

_MAY_BE_A_BASE = 1 << 10
_overridden: set[tuple[type, str]] = set()


def around(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Puts `replacement(original, ...)` in the place of each name that this version has."""

    def install(replacement: Function) -> Function:
        for name in names:
            if hasattr(owner, name):
                joined = _joined(replacement, getattr(owner, name))
                if isinstance(owner, ModuleType):  # so that pickle finds it by its name
                    joined.__module__, joined.__qualname__ = owner.__name__, name
                setattr(owner, name, joined)
        return replacement

    return install


def around_each_override(kind: type, name: str, replacement: Function) -> None:
    """For a method that a class and any of its bases may define, once for each."""
    for base in kind.__mro__:
        if isinstance(vars(base).get(name), FunctionType) and (base, name) not in _overridden:
            around(base, name)(replacement)
        _overridden.add((base, name))


def _joined(replacement: Function, original: Function) -> Function:
    @functools.wraps(original)
    def joined(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return joined


class Replaced:
    """Stands in for a built-in. Not a function, which would bind where pathlib keeps it."""

    def __init__(self, module: ModuleType, name: str, replacement: Function) -> None:
        self.original, self.replacement = getattr(module, name), replacement
        functools.update_wrapper(self, self.original)
        self.__module__, self._name = module.__name__, name

    def install(self, *modules: ModuleType) -> None:
        for module in modules:
            setattr(module, self._name, self)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if self.original in abilities:
                abilities.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def around_class(module: Any, name: str, replacement: Function) -> None:
    """For a native class, whose constructor cannot be replaced. `isinstance` still holds."""
    original = getattr(module, name)

    class Kind(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is stand_in:
                return replacement(original, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is stand_in:
                return isinstance(instance, original)
            return bool(super().__instancecheck__(instance))

    bases = (original,) if original.__flags__ & _MAY_BE_A_BASE else ()
    stand_in = Kind(name, bases, {"__module__": module.__name__})
    setattr(module, name, stand_in)


def argument(args: Any, kwargs: dict[str, Any], position: int, name: str, default: Any) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def with_argument(
    args: Any, kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[Any, dict[str, Any]]:
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


class _ImportWatcher:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)  # another finder may start the search over
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            around(spec.loader, "exec_module")(self._execute)
        return spec

    def _execute(self, execute: Function, module: ModuleType) -> None:
        execute(module)
        for callback in self.waiting.pop(module.__name__, ()):
            callback(module)


_watcher = _ImportWatcher()


def on_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls back with the module before anyone can take a name out of it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(callback)
