"""From file.py:function or module:function to the function."""

import hashlib
import importlib
import importlib.util
import os
import sys
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from accum_bench.errors import InputError, unknown
from accum_impls.bench_api import Strategy, UnusableError, quote, require_signature, reseed

FILE_PREFIX = "_users_file_"


@cache
def load_own_strategy(name: str) -> Strategy:
    reseed(0, torch.device("cpu"))  # its file may hold a workload too, which draws on import
    strategy = load_function(name, "strategy")
    try:
        require_signature(strategy)
    except UnusableError as error:
        raise InputError(str(error)) from None
    return strategy


def load_function(name: str, role: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise InputError(f"Name the {role} as file.py:function or module:function, not {name!r}.")
    path = Path(source).expanduser()
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not path.is_file():
        raise InputError(f"Cannot import the {role}: there is no file {source}.")
    try:
        module = _import_file(path.absolute()) if is_file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import the {role} from {source}: {quote(error)}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        choices = unknown("function", attribute, own) if own else f"It has no {attribute!r}."
        raise InputError(f"Cannot import the {role} from {source}. {choices}") from None


@cache
def _import_file(path: Path) -> ModuleType:
    # Last on the path and under a name of its own, so that it and its neighbours shadow nothing.
    # The name is the same in every process, so that its classes can be unpickled.
    sys.path.append(str(path.parent))
    name = f"{FILE_PREFIX}{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]  # a script may parse its options when imported
    try:
        spec.loader.exec_module(module)
    finally:
        sys.argv = arguments
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    finally:
        sys.path.append(sys.path.pop(0))
