"""For where a framework has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """On this one object. What its class gives shows again afterwards."""
    earlier = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if earlier is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = earlier
