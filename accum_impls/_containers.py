"""Walks the containers that a batch can be made of: mappings, lists, tuples and dataclasses.

torch's pytree would take a BatchEncoding, a dataclass or a subclass of dict for a single leaf.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """By key, position or attribute. None for what is no container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_members(original: Any, members: dict[Any, Any]) -> Any:
    """A container of the same type."""
    if isinstance(original, list | tuple):
        values = list(members.values())
        return type(original)(*values) if hasattr(original, "_fields") else type(original)(values)
    if isinstance(original, UserDict):
        # Built anew: a copy of a BatchEncoding would keep the encodings of every row.
        return type(original)(members)
    if isinstance(original, Mapping) and not isinstance(original, dict):
        return members
    clone = copy.copy(original)  # not replace(), which would run __post_init__ a second time
    for key, value in members.items():
        if isinstance(clone, dict):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)
    return clone


def member(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def values_in(batch: Any) -> Iterator[Any]:
    """All that is no container itself."""
    if (members := members_of(batch)) is None:
        yield batch
        return
    for each in members.values():
        yield from values_in(each)


def attributes_of(value: Any) -> list[Any]:
    """Those of a plain object, which can be looked into but not rebuilt."""
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, n, None) for n in slots)]


def tensors_in(batch: Any, depth: int = 8) -> list[Tensor]:
    """Also those that plain objects hold, down to `depth` objects. The order is fixed."""
    if isinstance(batch, Tensor):
        return [batch]
    if isinstance(batch, dict | list | tuple):
        inner = list((members_of(batch) or {}).values())
    else:  # by its attributes, since a dataclass or a mapping can hold more than its members
        inner = attributes_of(batch) if depth and not callable(batch) else []
    return [tensor for each in inner for tensor in tensors_in(each, max(depth - 1, 0))]


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if (members := members_of(batch)) is None:
        return batch
    return with_members(batch, {key: map_tensors(function, v) for key, v in members.items()})


def is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0
