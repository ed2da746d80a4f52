"""Rows out of nested batches.

A *field* is a tensor or array with at least one dimension, or a list of plain values, and holds
one entry per row. Anything else, such as a number, a string or None, is shared by all rows.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_fields(function: Callable[[str, Any], Any], batch: Any, path: str = "batch") -> Any:
    """A batch of the same structure and types, with `function(path, field)` for each field."""
    if _is_field(batch):
        return function(path, batch)
    if isinstance(batch, Mapping):
        items = {key: map_fields(function, v, f"{path}[{key!r}]") for key, v in batch.items()}
        return _with_items(batch, items)
    if isinstance(batch, list | tuple):
        values = [map_fields(function, v, f"{path}[{i}]") for i, v in enumerate(batch)]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if _is_dataclass_instance(batch):
        clone = copy.copy(batch)  # not replace(), which would run __post_init__ a second time
        for name, value in _attributes(batch).items():
            object.__setattr__(clone, name, map_fields(function, value, f"{path}.{name}"))
        return clone
    return batch


def row_count(batch: Any) -> int:
    sizes: dict[str, int] = {}

    def note(path: str, field: Any) -> Any:
        sizes[path] = len(field)
        return field

    map_fields(note, batch)
    if not sizes:
        raise TypeError(f"Found no tensor or list with rows in this {type(batch).__name__}.")
    (first, rows), *others = sizes.items()
    for path, size in others:
        if size != rows:
            raise ValueError(
                f"The fields disagree on the number of rows: {first} has {rows}, {path} has "
                f"{size}. Keep a tensor that all rows share in the objective, not in the batch."
            )
    return rows


def take_rows(batch: Any, rows: slice | list[int]) -> Any:
    def take(_: str, field: Any) -> Any:
        if isinstance(field, list | tuple) and isinstance(rows, list):
            return type(field)(field[row] for row in rows)
        return field[rows]

    return map_fields(take, batch)


def to_own_device(batch: Any, device: torch.device) -> Any:
    """For a batch that came from another rank. What was on the CPU there stays on it."""

    def move(_: str, field: Any) -> Any:
        return field.to(device) if isinstance(field, torch.Tensor) and not field.is_cpu else field

    return map_fields(move, batch)


def _is_field(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and not hasattr(value, "_fields") and not _holds_array(value)
    return getattr(value, "ndim", 0) > 0


def _holds_array(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_array, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_array, value))
    if _is_dataclass_instance(value):
        return _holds_array(_attributes(value))
    return getattr(value, "ndim", 0) > 0


def _with_items(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(original, UserDict):
        # Built anew: a copy of a BatchEncoding would keep the encodings of every row.
        return type(original)(items)
    if not isinstance(original, dict):
        return items
    clone = copy.copy(original)
    for key, value in items.items():
        clone[key] = value
    return clone


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _attributes(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
