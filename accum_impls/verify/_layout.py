"""One window, seen from both sides: as the full batch, and as each rank's micro-batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accum_impls._batches.rows import map_fields, row_count
from accum_impls._containers import tensors_in
from accum_impls.verify._control_group import ControlGroup
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._model.copies import copy_of_batch


@dataclass(frozen=True, eq=False)
class Layout:
    parts: list[Any]  # the full batch; in several parts only where one pass cannot take it
    by_rank: list[list[Any]]

    @property
    def micro_batches(self) -> list[Any]:
        return [piece for rank in self.by_rank for piece in rank]


def lay_out(
    batch: Any, split: Callable[[Any], Iterable[Any]], control: ControlGroup, device: torch.device
) -> Layout:
    """`batch` is this rank's share, or the whole batch if it is the same on all ranks."""
    if not callable(split):
        raise UnusableError("split= takes a function, such as lambda batch: split(batch, 4).")
    pieces = split(copy_of_batch(batch))
    if isinstance(pieces, Tensor) or hasattr(pieces, "keys") or not isinstance(pieces, Iterable):
        raise UnusableError(
            f"split returned a {type(pieces).__name__}, and has to return a list of micro-batches."
        )
    own = copy_of_batch((batch, list(pieces)))
    shares = [copy_of_batch(each, device=device) for each in control.gather_onto(own, device)]
    batches, by_rank = [share[0] for share in shares], [share[1] for share in shares]
    if not all(by_rank):
        raise UnusableError("split returned no micro-batch.")
    if not _all_same(batches):
        return Layout(_joined(batches), by_rank)
    if _all_same(by_rank) and len(by_rank[0]) % control.size == 0:
        by_rank = [by_rank[0][rank :: control.size] for rank in range(control.size)]
    elif _all_same(by_rank):
        return Layout(_joined(batches), by_rank)
    return Layout(batches[:1], by_rank)


def rows_in(batch: Any) -> int | None:
    try:
        return row_count(batch)
    except (TypeError, ValueError):
        return None


def _all_same(batches: list[Any]) -> bool:
    first, *others = map(tensors_in, batches)
    if not first:
        return len(set(map(repr, batches))) == 1
    return all(len(other) == len(first) and all(map(_same, first, other)) for other in others)


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _joined(batches: list[Any]) -> list[Any]:
    """One batch of all the rows, unless the shapes differ: only the user knows how to pad."""
    if not all(map(rows_in, batches)):
        return batches
    fields: dict[str, list[Any]] = {}
    for batch in batches:
        map_fields(lambda path, field: fields.setdefault(path, []).append(field), batch)
    joinable = all(
        len(same) == len(batches)
        and all(isinstance(each, Tensor) and each.shape[1:] == same[0].shape[1:] for each in same)
        for same in fields.values()
    )
    if not joinable:
        return batches
    return [map_fields(lambda path, _: torch.cat(fields[path]), batches[0])]
