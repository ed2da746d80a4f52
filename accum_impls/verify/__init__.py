"""Judges any strategy against the full batch in float64, and names the cause of a difference."""

from importlib import import_module
from types import ModuleType

from accum_impls.verify._check import check
from accum_impls.verify._verdict import Verdict
from accum_impls.verify._watch import watch

__all__ = ["Verdict", "check", "watch"]


def __getattr__(name: str) -> ModuleType:
    if name == "properties":  # imported on demand, since it needs hypothesis
        return import_module(f"{__name__}.properties")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
