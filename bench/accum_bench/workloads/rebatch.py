"""Batches of the size that a run needs, from whatever a user's workload gave."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from accum_bench.errors import InputError
from accum_impls.bench_api import map_fields, row_count, take_rows


def windows_from(batches: Any, rows: int, wanted: int) -> tuple[list[Any], int]:
    """`wanted` batches of `rows` rows, and how many rows were read. Too few are used again."""
    given = batches(rows) if callable(batches) and not isinstance(batches, Iterable) else batches
    if isinstance(given, Dataset) and not isinstance(given, IterableDataset):
        raise InputError("a Dataset gives rows and not batches. Put it in a DataLoader.")
    read, total = [], 0
    for batch in [given] if _is_one_batch(given) else given:
        read.append(batch)
        total += row_count(batch)
        if total >= rows * wanted:
            break
    if not total:
        raise InputError("its batches hold no rows.")
    if callable(batches) and (whole := [each for each in read if row_count(each) == rows]):
        read, total = whole, rows * len(whole)  # without a loader's short last batch
    return list(islice(_regrouped(cycle(read), rows), wanted)), min(total, rows * wanted)


def joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    fields: dict[str, list[Any]] = {}
    for part in parts:
        map_fields(lambda path, field: fields.setdefault(path, []).append(field), part)

    def join(path: str, first: Any) -> Any:
        if isinstance(first, list | tuple):
            return type(first)(value for each in fields[path] for value in each)
        if len(shapes := {tuple(each.shape[1:]) for each in fields[path]}) > 1:
            raise InputError(
                f"its batches have to be joined, but the rows of {path} have the shapes "
                f"{sorted(shapes)}. Return a function of the batch size, such as "
                "lambda rows: DataLoader(dataset, rows, collate_fn=pad)."
            )
        return torch.cat([torch.as_tensor(each) for each in fields[path]])

    return map_fields(join, parts[0])


def _is_one_batch(given: Any) -> bool:
    if isinstance(given, list | tuple) and given and all(isinstance(e, Mapping) for e in given):
        return False
    return isinstance(given, Mapping | Tensor | tuple) or not isinstance(given, Iterable)


def _regrouped(batches: Iterator[Any], rows: int) -> Iterator[Any]:
    parts, missing = [], rows
    for batch in batches:
        start, size = 0, row_count(batch)
        while start < size:
            end = min(size, start + missing)
            # Rows by number are copies, where a slice would be stored with all that it is part of.
            parts.append(take_rows(batch, list(range(start, end))))
            start, missing = end, missing - (end - start)
            if not missing:
                yield joined(parts)
                parts, missing = [], rows
