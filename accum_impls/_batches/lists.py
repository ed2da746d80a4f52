"""Whether a list in a batch holds its rows or its fields, which can look alike."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from accum_impls._containers import is_array, members_of, values_in

# A DataLoader's list is a few fields, such as inputs and targets, or an anchor and two others.
_FEW = 3
_CHANNELS = 3
_TOKEN_FIELDS = ("input_ids", "attention_mask")


class Holds(Enum):
    ROWS = auto()
    FIELDS = auto()


class RowList(list[Any]):
    """Cut from a list of rows. A short one could otherwise be taken for fields."""


class FieldList(list[Any]):
    """Cut from a list of fields, which could otherwise be taken for rows."""


class Readings(NamedTuple):
    """`usual` decides where the rest of the batch fits both. Without one, that is an error."""

    possible: tuple[Holds, ...]
    usual: Holds | None


ONLY_ROWS, ONLY_FIELDS = (Readings((each,), each) for each in Holds)


def readings_of(items: Sequence[Any], *, is_batch: bool) -> Readings:
    if isinstance(items, RowList | FieldList):
        return ONLY_ROWS if isinstance(items, RowList) else ONLY_FIELDS
    if not any(map(is_array, values_in(items))):
        return _of_plain_values(items, is_batch)
    if not _are_alike(items) or (is_batch and isinstance(items, tuple)):
        return ONLY_FIELDS
    if not is_array(items[0]):
        return _either(_usual_for_containers(items))
    if items[0].ndim == 3 and all(len(each) == _CHANNELS for each in items):
        return _either(None)  # images, or fields of three rows
    if is_batch and len(items) <= _FEW:
        return ONLY_FIELDS
    return _either(_usual_for_arrays(items, is_batch))


def _either(usual: Holds | None) -> Readings:
    return Readings(tuple(Holds), usual)


def _of_plain_values(items: Sequence[Any], is_batch: bool) -> Readings:
    """A DataLoader turns numbers into tensors, but leaves each column of strings as a tuple."""
    if not all(map(members_of, items)):
        return ONLY_ROWS
    if is_batch and isinstance(items, tuple):
        return _either(Holds.FIELDS)
    kinds = [{isinstance(value, str | bytes) for value in values_in(each)} for each in items]
    if any(len(each) != 1 for each in kinds) or not any(map(any, kinds)):
        return ONLY_ROWS
    length = sum(1 for _ in values_in(items[0]))
    if (len(items) <= _FEW) == (length <= _FEW):
        return _either(None)
    return _either(Holds.FIELDS if len(items) <= _FEW else Holds.ROWS)


def _usual_for_arrays(items: Sequence[Any], is_batch: bool) -> Holds | None:
    first = items[0]
    if len(items) <= _FEW:
        return Holds.FIELDS if first.ndim > 1 else None
    is_tokens = first.ndim > 1 and "int" in str(_dtype_of(first))
    if is_tokens or len({each.shape[1:] for each in items}) > 1:
        return Holds.FIELDS if is_batch else None
    return None


def _usual_for_containers(items: Sequence[Any]) -> Holds | None:
    members = members_of(items[0]) or {}
    if any(getattr(members.get(name), "ndim", 0) == 1 for name in _TOKEN_FIELDS):
        return Holds.ROWS
    if any(members_of(each) is None and not is_array(each) for each in members.values()):
        return Holds.ROWS if len(items) > _FEW else None  # a label or a name of its own
    has_matrix = any(getattr(each, "ndim", 0) > 1 for each in values_in(items[0]))
    return Holds.FIELDS if has_matrix and len(items) <= _FEW else None


def _are_alike(items: Sequence[Any]) -> bool:
    if all(map(is_array, items)):
        return len({(each.ndim, _dtype_of(each)) for each in items}) == 1
    keys = [set(members_of(each) or ()) for each in items]
    return len(set(map(type, items))) == 1 and bool(set.intersection(*keys))


def _dtype_of(array: Any) -> Any:
    return getattr(array, "dtype", None)
