"""Cutting a batch into micro-batches. Every row lands in exactly one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from accum_impls.batches import map_fields, row_count, take_rows
from accum_impls.grouping import groups_by_rank
from accum_impls.objective import IGNORE_INDEX

Batch = TypeVar("Batch")
Lengths = Sequence[int] | Tensor

# What one more micro-batch costs on a CPU, in tokens, for models of 16M to 135M parameters.
_PASS_COST_ON_CPU = 32


def split(batch: Batch, rows: int) -> list[Batch]:
    """Micro-batches of `rows` rows, in order; the last may be shorter. Tensors are views."""
    _require_positive("rows", rows)
    starts = range(0, row_count(batch), rows)
    return [take_rows(batch, slice(start, start + rows)) for start in starts]


def windows(loader: Iterable[Batch], k: int) -> Iterator[list[Batch]]:
    """Lists of `k` batches, and a shorter one of those that are left. It reads no further ahead."""
    _require_positive("k", k)
    return _windows(iter(loader), k)


def _windows(batches: Iterator[Batch], k: int) -> Iterator[list[Batch]]:
    while window := list(islice(batches, k)):
        yield window
        if len(window) < k:  # some loaders start over when they are asked again
            return


def split_by_tokens(
    batch: Batch,
    max_tokens: int,
    *,
    lengths: Lengths | Callable[[Batch], Lengths] | None = None,
    trim: Callable[[Batch, int], Batch] | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> list[Batch]:
    """Micro-batches of rows of similar length, each at most `max_tokens` with its padding.

    A row longer than that goes alone. Lengths come from `attention_mask`, and trailing padding is
    cut from every tensor that is as wide as the mask. For other batches give `lengths`, one per
    row, and `trim(micro_batch, length)`. With `ranks`, each rank passes the same whole batch and
    gets its share, which is as much work as any other's.
    """
    _require_positive("max_tokens", max_tokens)
    _require_positive("ranks", ranks)
    if rank not in range(ranks):
        raise ValueError(f"rank must be from 0 to {ranks - 1}, one below ranks, not {rank!r}.")
    rows = row_count(batch)
    if lengths is None:
        lengths = _extents(batch)
    elif callable(lengths):
        lengths = lengths(batch)
    if trim is None:
        trim = partial(_trim_columns, width=_attention_mask(batch).shape[1])
    row_lengths = torch.as_tensor(lengths).long().tolist()
    if len(row_lengths) != rows:
        raise ValueError(f"Got {len(row_lengths)} lengths for a batch of {rows} rows.")
    # A model cannot run on zero columns, and under DDP every rank has to run it.
    row_lengths = [max(length, 1) for length in row_lengths]
    groups = groups_by_rank(row_lengths, max_tokens, _pass_cost(max_tokens), ranks)[rank]
    return [trim(take_rows(batch, members), row_lengths[members[0]]) for members in groups]


def _pass_cost(max_tokens: int) -> int:
    if torch.cuda.is_initialized():  # a GPU often waits for the host, whatever a pass holds
        return max_tokens
    return min(_PASS_COST_ON_CPU, max_tokens // 16)  # a small budget says that tokens are dear


def _extents(batch: Any) -> Tensor:
    """Where each row ends. Leading padding stays, since cutting it would shift the positions."""
    mask = _attention_mask(batch)
    in_use = mask != 0
    labels = _get(batch, "labels")
    if isinstance(labels, Tensor) and labels.shape == mask.shape:
        # A label on padding is counted by the full batch, so it has to survive the cut.
        in_use = in_use | (labels.to(mask.device) != IGNORE_INDEX)
    return (in_use * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(dim=1)


def _trim_columns(batch: Batch, length: int, width: int) -> Batch:
    def cut(_: str, field: Any) -> Any:
        is_sequence = isinstance(field, Tensor) and field.ndim > 1 and field.shape[1] == width
        return field[:, :length].contiguous() if is_sequence else field

    return map_fields(cut, batch)


def _attention_mask(batch: Any) -> Tensor:
    mask = _get(batch, "attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "split_by_tokens needs an attention_mask tensor of shape (rows, positions) in the "
            "batch, or both lengths= and trim=."
        )
    return mask


def _get(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def _require_positive(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
