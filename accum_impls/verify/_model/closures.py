"""What a function can reach, and a deep copy that includes it. deepcopy takes functions as is."""

import copy
import dis
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reachable(root: Any, known: set[int] | dict[int, Any]) -> dict[int, Any]:
    """By id. It stops at what is `known`, and at classes, loggers and Python's modules."""
    found, waiting = {}, [root]
    while waiting:
        each = waiting.pop()
        is_known = id(each) in found or id(each) in known
        if not is_known and not isinstance(each, type | ModuleType | Logger):
            found[id(each)] = each
            waiting += _members(each)
    return found


def variables_of(function: FunctionType, use: str) -> set[tuple[int, str]]:
    """The global and enclosing variables that it does `use` on: "LOAD" or "STORE"."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    enclosing = _names(function.__code__, f"{use}_DEREF") & cells.keys()
    return {(id(cells[name]), name) for name in enclosing} | {
        (id(function.__globals__), name) for name in _names(function.__code__, f"{use}_GLOBAL")
    }


def deep_copy(root: Any, memo: dict[int, Any]) -> Any:
    """Its functions see copies of their variables, or what `memo` has for them."""
    found = list(reachable(root, memo).values())
    memo.setdefault(id(memo), []).append(found)  # as deepcopy does, so that no id is used again
    functions = [each for each in found if isinstance(each, FunctionType)]
    cells = [each for each in found if isinstance(each, CellType)]
    for each in found:
        if isinstance(each, CellType):
            memo[id(each)] = CellType()
        elif isinstance(each, Tensor) and not each.is_leaf:
            memo[id(each)] = each.detach().clone()
    for each in functions:
        closure = tuple(memo[id(cell)] for cell in each.__closure__ or ())
        scope = each.__globals__ if _is_installed(each) else dict(each.__globals__)
        memo[id(each)] = FunctionType(each.__code__, scope, each.__name__, None, closure)
    for each in found:
        if isinstance(each, BuiltinMethodType) and id(each.__self__) in map(id, found):
            memo[id(each)] = getattr(_copy(each.__self__, memo), each.__name__)
    for cell in cells:
        for content in _members(cell):
            memo[id(cell)].cell_contents = _copy(content, memo)
    for each in functions:
        twin = memo[id(each)]
        twin.__defaults__ = _copy(each.__defaults__, memo)
        twin.__kwdefaults__ = _copy(each.__kwdefaults__, memo)
        vars(twin).update(_copy(vars(each), memo))
        twin.__globals__.update({n: _copy(value, memo) for n, value in _globals_of(each).items()})
    return _copy(root, memo)


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, ModuleType):
        return value
    return memo[id(value)] if id(value) in memo else copy.deepcopy(value, memo)


def _members(value: Any) -> list[Any]:
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        own = [*_globals_of(value).values(), *vars(value).values()]
        return [*(value.__closure__ or ()), *defaults, *own]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [] if value.__self__ is None else [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    return list(getattr(value, "__dict__", {}).values())


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """An installed package's are its own machinery, and hold nothing of the user's."""
    names = set() if _is_installed(function) else _names(function.__code__, "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def _is_installed(function: FunctionType) -> bool:
    is_this_library = (function.__module__ or "").startswith("accum_impls")
    return is_this_library or function.__code__.co_filename.startswith(_INSTALLED)


def _names(code: CodeType, operation: str) -> set[str]:
    return {each.argval for each in _instructions(code) if each.opname == operation}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)
