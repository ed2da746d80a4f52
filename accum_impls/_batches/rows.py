"""Rows out of nested batches.

A *field* is a tensor, an array or a list with one entry per row. Anything else, such as a number,
a string or None, is shared by all rows.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from accum_impls._batches.lists import ONLY_FIELDS, ONLY_ROWS, FieldList, Holds, Readings, RowList
from accum_impls._batches.lists import readings_of as readings_of_list
from accum_impls._containers import is_array, members_of, with_members

RECORD = "packing"  # the key under which a piece of pack() keeps its rows
PACKED_BOUNDS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q", "cu_seq_lens")
# These have an entry for each class or position, also when that is the number of rows.
_NOT_BY_ROW = ("class_weight", "class_weights", "pos_weight", "cache_position")
_KEEP_IT_OUT = "Keep what all rows share in the objective, not in the batch."


class AmbiguousRowsError(ValueError):
    def __init__(self, path: str, items: int, entries: int) -> None:
        super().__init__(
            f"{path} could be {items} rows, or {items} fields of {entries} rows each. If they are "
            "rows, collate them first, as torch.utils.data.default_collate does. If they are "
            "fields, put them in a dict."
        )
        self.most_rows = max(items, entries)


@dataclass(frozen=True)
class _Part:
    """A batch or anything in it. `members` are there if it can be read as a container."""

    path: str
    value: Any
    readings: Readings | None
    members: "dict[Any, _Part]"

    def row_counts(self, *, as_usual: bool = False) -> set[int] | None:
        """Those that it allows, or None if it fits any."""
        if self.readings is None:
            return None
        usual = self.readings.usual
        possible = (usual,) if usual and as_usual else self.readings.possible
        counts = {len(self.value)} if Holds.ROWS in possible else set()
        if Holds.FIELDS not in possible:
            return counts
        inner = self.counts_of_members(as_usual=as_usual)
        return (counts or None) if inner is None else counts | inner

    def counts_of_members(self, *, as_usual: bool = False) -> set[int] | None:
        found = (each.row_counts(as_usual=as_usual) for each in self.members.values())
        bound = [each for each in found if each is not None]
        return set.intersection(*bound) if bound else None


class Fields:
    """A batch, read once, from which any number of pieces can be taken."""

    def __init__(self, batch: Any) -> None:
        self._root = _read(batch, "batch")
        self.by_path: dict[str, Any] = {}
        counts = self._root.row_counts()
        if counts is None:
            raise TypeError(f"Found no tensor or list with rows in this {type(batch).__name__}.")
        if len(counts) > 1:
            counts = self._root.row_counts(as_usual=True) or counts
        self._find(self._root, min(counts) if len(counts) == 1 else None)
        (first, field), *others = self.by_path.items()
        self.rows = len(field)
        for path, other in others:
            if len(other) != self.rows:
                raise ValueError(
                    f"The fields disagree on the number of rows: {first} has {self.rows}, {path} "
                    f"has {len(other)}. {_KEEP_IT_OUT}"
                )

    def map(self, function: Callable[[str, Any], Any]) -> Any:
        """A batch of the same structure, with `function(path, field)` for each field."""
        return self._mapped(function, self._root)

    def take(self, rows: slice | list[int]) -> Any:
        return self.map(lambda _, field: take_from(field, rows))

    def _find(self, part: _Part, rows: int | None) -> None:
        if part.readings is None:
            _refuse_hidden_rows(part, rows)
        elif _reading(part, rows) is Holds.ROWS:
            self.by_path[part.path] = part.value
        else:
            for each in part.members.values():
                self._find(each, rows)

    def _mapped(self, function: Callable[[str, Any], Any], part: _Part) -> Any:
        if part.readings is None:
            return part.value
        if part.path in self.by_path:
            return function(part.path, part.value)
        members = {key: self._mapped(function, each) for key, each in part.members.items()}
        if type(part.value) is list and part.readings != ONLY_FIELDS:
            return FieldList(members.values())
        return with_members(part.value, members)


def map_fields(function: Callable[[str, Any], Any], batch: Any) -> Any:
    return Fields(batch).map(function)


def row_count(batch: Any) -> int:
    return Fields(batch).rows


def take_rows(batch: Any, rows: slice | list[int]) -> Any:
    return Fields(batch).take(rows)


def _read(value: Any, path: str) -> _Part:
    if is_array(value) or (isinstance(value, range | deque) and value):
        return _Part(path, value, ONLY_ROWS, {})
    if not (members := members_of(value)):
        return _Part(path, value, None, {})
    is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    readings = readings_of_list(value, is_batch=path == "batch") if is_list else ONLY_FIELDS
    if readings == ONLY_ROWS:
        return _Part(path, value, readings, {})
    _refuse_by_name(members, path)
    step = "[{!r}]" if is_list or hasattr(value, "keys") else ".{}"
    parts = {key: _read(each, path + step.format(key)) for key, each in members.items()}
    return _Part(path, value, readings, parts)


def _reading(part: _Part, rows: int | None) -> Holds:
    assert part.readings is not None
    possible, usual = part.readings
    if len(possible) == 1:
        return possible[0]
    items, inner = len(part.value), part.counts_of_members() or set()
    as_rows, as_fields = rows in (None, items), bool(inner) and rows in (None, *inner)
    if as_rows != as_fields:
        return Holds.ROWS if as_rows else Holds.FIELDS
    if usual is None and as_rows and rows is not None and _may_be_a_loaders_numbers(part):
        return Holds.FIELDS
    if usual is None and as_rows and max(items, *inner) > 1:
        raise AmbiguousRowsError(part.path, items, max(inner))
    return usual or Holds.ROWS


def _may_be_a_loaders_numbers(part: _Part) -> bool:
    """A DataLoader gives each row's list of n numbers as n fields, also in a batch of n rows."""
    is_flat = all(getattr(each, "ndim", 0) == 1 for each in part.value)
    return is_flat and part.path != "batch" and "input_ids" not in part.path


def take_from(field: Any, rows: slice | list[int]) -> Any:
    if isinstance(field, range | deque):
        field = list(field)
    if not isinstance(field, list | tuple):
        return getattr(field, "iloc", field)[rows]  # pandas would look the numbers up as labels
    taken: Sequence[Any] = field[rows] if isinstance(rows, slice) else [field[row] for row in rows]
    if isinstance(field, list) and taken and readings_of_list(taken, is_batch=False) != ONLY_ROWS:
        return RowList(taken)
    return type(field)(taken)


def _refuse_by_name(members: Any, path: str) -> None:
    for name in PACKED_BOUNDS:
        if members.get(name) is not None:
            raise ValueError(
                f"This batch is packed already: {path} has {name}, and its rows lie end to end. "
                "Split the rows before you pack them, and pass the packs as the micro-batches, "
                "for example with windows(loader, k)."
            )
    for name in _NOT_BY_ROW:
        if is_array(members.get(name)):
            raise ValueError(
                f"{name} in {path} does not have one entry a row, so it cannot be cut. "
                f"{_KEEP_IT_OUT} If it does have one entry a row, give it another name."
            )


def _refuse_hidden_rows(part: _Part, rows: int | None) -> None:
    """An object that cannot be cut would reach every micro-batch whole."""
    if isinstance(part.value, nn.Module | type):
        return
    for name, value in getattr(part.value, "__dict__", {}).items():
        if is_array(value) and len(value) == rows:
            raise ValueError(
                f"{part.path}.{name} has one entry a row, but a {type(part.value).__name__} "
                f"cannot be cut. Make it a dict or a dataclass. {_KEEP_IT_OUT}"
            )
