"""From a name on the command line to a strategy."""

import importlib
import importlib.util
import os
import sys
from functools import cache, reduce
from pathlib import Path
from types import ModuleType

import accum_impls
from accum_bench.catalogue import TUNED
from accum_bench.errors import InputError, unknown
from accum_impls.verify.calling import Strategy, require_signature
from accum_impls.verify.errors import UnusableError, quote

BUILT_IN = ("naive", "no_sync", "loss_scaled", "token_normalized", "fused")

_FORMS = "Your own is named as file.py:function or module:function."


@cache
def load_strategy(name: str) -> Strategy:
    if name in BUILT_IN:
        return getattr(accum_impls, name)
    if name == TUNED:
        raise InputError(
            "tuned is fused with a split and an objective of its own. Verify fused here, and the "
            "three together with accum-bench run."
        )
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        if name.rstrip(":").endswith(".py"):
            raise InputError(f"Name the function too: {name.rstrip(':')}:function.")
        raise InputError(f"{unknown('strategy', name, BUILT_IN)} {_FORMS}")
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not Path(source).expanduser().is_file():
        raise InputError(f"Cannot import the strategy: there is no file {source}.")
    try:
        module = _import_file(Path(source).expanduser()) if is_file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import the strategy from {source}: {quote(error)}") from error
    try:
        strategy: Strategy = reduce(getattr, attribute.split("."), module)  # type: ignore[assignment]
        require_signature(strategy)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        choices = unknown("function", attribute, own) if own else f"It has no {attribute!r}."
        raise InputError(f"Cannot import the strategy from {source}. {choices}") from None
    except UnusableError as error:
        raise InputError(str(error)) from None
    return strategy


def _import_file(path: Path) -> ModuleType:
    # Last on the path and under a name of its own, so that it and its neighbours shadow nothing.
    sys.path.append(str(path.absolute().parent))
    spec = importlib.util.spec_from_file_location("_strategy_under_test", path.absolute())
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    finally:
        sys.path.append(sys.path.pop(0))
