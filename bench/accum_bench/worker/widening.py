"""Keeps a user's loss, count and strategy in float64 while their logic is checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from accum_impls.verify.float64 import Widening
from accum_impls.verify.intercepting import Call, Intercepting
from accum_impls.verify.randomness import without_dropout


@contextmanager
def widening() -> Iterator[None]:
    wide = Widening()
    with wide.active(without_dropout), wide.in_the_model():
        yield


def counting_in_float64(count: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A sum of fp32 class weights rounds differently for each split, and meets no wider tensor."""

    def wide_count(batch: Any) -> Any:
        with Intercepting(_with_wide_arguments):
            return count(batch)

    return wide_count


def _with_wide_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    def widen(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    name = getattr(func, "__name__", "")
    writes = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    return func, args if writes else tuple(map(widen, args)), kwargs
