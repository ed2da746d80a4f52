"""Reads data in the script's own process, with draws and a shuffle that both runs share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils import fetch

from ..patches import Function, around
from ..position import being, key_of, position
from ..settings import mark, settings

_epochs: Counter[int] = Counter()  # by dataset
_shuffles: Counter[int] = Counter()  # by length


def install() -> None:
    around(data.DataLoader, "__iter__")(_without_workers)
    around(fetch._BaseDatasetFetcher, "__init__")(_start_epoch)
    around(fetch._MapDatasetFetcher, "fetch")(_fetch_rows)
    around(fetch._IterableDatasetFetcher, "fetch")(_fetch_from_stream)
    around(data.DistributedSampler, "__iter__")(_shuffle_over_ranks)
    around(data.RandomSampler, "__iter__")(_shuffle)


def _without_workers(original: Function, loader: Any) -> Any:
    if loader.num_workers:
        mark("off-workers")
        loader.num_workers = loader.timeout = 0
    return original(loader)


def _start_epoch(original: Function, fetcher: Any, *args: Any, **kwargs: Any) -> None:
    original(fetcher, *args, **kwargs)
    _epochs[id(fetcher.dataset)] += 1
    fetcher.audited_epoch = _epochs[id(fetcher.dataset)]


def _fetch_from_stream(original: Function, fetcher: Any, indices: Any) -> Any:
    with being(in_loader=True):
        return original(fetcher, indices)


def _fetch_rows(original: Function, fetcher: Any, indices: Any) -> Any:
    if not (fetcher.auto_collation and isinstance(indices, list)):
        return _fetch_from_stream(original, fetcher, indices)
    keys = [key_of(str(index), fetcher.audited_epoch) for index in indices]
    dataset = inner = fetcher.dataset
    while type(inner) is data.Subset:
        inner = inner.dataset
    with being(in_loader=True, collating=keys, draws_in_scope=Counter()):
        if getattr(inner, "__getitems__", None):  # it may pad, so its rows cannot be read apart
            return original(fetcher, indices)
        rows = [_read(dataset, index, keys[number]) for number, index in enumerate(indices)]
        return fetcher.collate_fn(rows)


def _read(dataset: Any, index: Any, key: int) -> Any:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(key)
    try:
        with being(sample=key, sample_streams={}):
            return dataset[index]
    finally:
        torch.default_generator.set_state(state)


def _shuffle(original: Function, sampler: Any) -> Iterator[int]:
    """A framework swaps this sampler for the next one when it runs on several ranks."""
    size = len(sampler.data_source)
    mark("saw-shuffle")
    if not settings().across_ranks or sampler.replacement or sampler.num_samples != size:
        return original(sampler)
    generator = torch.Generator().manual_seed(_next_seed(size))
    return iter(torch.randperm(size, generator=generator, device="cpu").tolist())


def _shuffle_over_ranks(original: Function, sampler: Any) -> Iterator[int]:
    position.has_distributed_sampler = True
    sampler.shuffle = sampler.shuffle and settings().may_shuffle  # Lightning adds one on ranks
    if settings().across_ranks and sampler.shuffle:
        mark("saw-shuffle")
        sampler.seed = _next_seed(len(sampler.dataset)) - sampler.epoch
    return original(sampler)


def _next_seed(size: int) -> int:
    _shuffles[size] += 1
    return _shuffles[size]
