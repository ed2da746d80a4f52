"""Finds how long an epoch is, and leaves out whole windows of it to get to its end."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from itertools import islice
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from .patches import Function, around
from .position import being, position
from .settings import mark, settings

_READ_AHEAD_S = 3

_fetches: Counter[Any] = Counter()  # in this step, by iterator
_training: list[Any] = []  # the iterator that feeds the steps
_epoch: dict[str, Any] = {}


def install() -> None:
    around(_SingleProcessDataLoaderIter, "__init__")(_start)
    around(_SingleProcessDataLoaderIter, "_next_data")(_fetch)
    around(data.DataLoader, "__len__")(_length)


def note_step() -> None:
    """The second step shows the pace, since a framework reads ahead in the first."""
    if position.steps == 2 and _fetches:
        iterator, pace = _fetches.most_common(1)[0]
        loader, _training[:] = iterator.audited_loader, [iterator]
        _epoch.update(loader=_identity(loader), pace=pace, rows=_rows_of(loader))
        _epoch["batches"] = length_of(loader)
    _fetches.clear()


def epoch() -> dict[str, Any]:
    """Its `rows`, and for a DataLoader its `batches` and their `pace` in a step, where known."""
    return _epoch if _epoch or not position.data_sizes else {"rows": max(position.data_sizes)}


def measure_stream() -> None:
    """Reads a stream without a length to its end, if that comes soon. It uses the stream up."""
    if not _training or _epoch["batches"] is not None:
        return
    iterator, left = _training[0], list[int]()
    stream = getattr(iterator._dataset_fetcher, "dataset_iter", None)
    size = iterator.audited_loader.batch_size or 1
    if stream is None or iterator._dataset_fetcher.ended:
        return

    def read() -> None:
        with contextlib.suppress(Exception):
            left.append(sum(1 for _ in stream))

    with being(in_loader=True):
        (reader := threading.Thread(target=read, daemon=True)).start()
        reader.join(_READ_AHEAD_S)
    if left:
        items = iterator._num_yielded * size + left[0]
        _epoch["batches"] = -(-items // size)
        _epoch["rows"] = items if iterator.audited_loader.batch_size else None


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _rows_of(loader: Any) -> int | None:
    """A sampler may take only a part of the data set, and a data set may hold whole batches."""
    if loader.batch_sampler is None:
        return None
    return length_of(getattr(loader.batch_sampler, "sampler", None)) or length_of(loader.dataset)


def _identity(loader: Any) -> str:
    return f"{type(loader.dataset).__name__} of {length_of(loader.dataset)}"


def _skipped(loader: Any) -> int:
    given = settings()
    is_meant = given.skipped_batches and _identity(loader) == given.skipped_loader
    return given.skipped_batches if is_meant else 0


def _length(original: Function, loader: Any) -> int:
    length, skipped = original(loader), _skipped(loader)
    return length - skipped if length > skipped else length  # another loader of the same rows


def _start(original: Function, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator.audited_loader = loader
    if not (skipped := _skipped(loader)):
        return
    fetcher = iterator._dataset_fetcher
    if hasattr(fetcher, "dataset_iter"):
        items = skipped * (loader.batch_size or 1)
        fetcher.dataset_iter = islice(fetcher.dataset_iter, items, None)
    elif len(loader._index_sampler) > skipped:
        iterator._sampler_iter = islice(iterator._sampler_iter, skipped, None)
    mark("shortened")


def _fetch(original: Function, iterator: Any) -> Any:
    batch = original(iterator)
    if position.steps < 2 and torch.is_grad_enabled():
        _fetches[iterator] += 1
    return batch
