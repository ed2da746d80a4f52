"""Cutting a batch into micro-batches. Every row lands in exactly one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from accum_impls._batches.grouping import groups_by_rank, groups_in_order
from accum_impls._batches.rows import AmbiguousRowsError, Fields
from accum_impls._batches.trimming import Padding, note_trim, trim_of

Batch = TypeVar("Batch")
Lengths = Sequence[int] | Tensor

# What one more micro-batch costs on a CPU, in tokens, for models of 16M to 135M parameters.
_PASS_COST_ON_CPU = 32


def split(batch: Batch, rows: int) -> list[Batch]:
    """Cuts a batch into micro-batches of a fixed number of rows, in order.

    Args:
        batch: A tensor, or any nesting of dicts, tuples, lists, dataclasses and `BatchEncoding`.
        rows: The rows in a micro-batch. The last may have fewer.

    Returns:
        A list of micro-batches that are built like the batch. Their tensors are views.

    Raises:
        ValueError: If `rows` is not a positive whole number, or it is unclear what the rows are.
        TypeError: If the batch holds no tensor or list with rows.
    """
    _require_positive("rows", rows)
    try:
        fields = Fields(batch)
    except AmbiguousRowsError as error:
        if error.most_rows > rows:
            raise
        return [batch]  # however it is read, as a loader's short last batch can be
    pieces = [fields.take(slice(start, start + rows)) for start in range(0, fields.rows, rows)]
    for piece in pieces:
        note_trim(piece, trim_of(batch))
    return pieces


def windows(loader: Iterable[Batch], k: int) -> Iterator[list[Batch]]:
    """Groups a loader's batches into windows.

    Args:
        loader: Any iterable of micro-batches. It is read no further than the current window.
        k: The micro-batches in a window.

    Returns:
        An iterator over lists of k micro-batches. The last list may be shorter.

    Raises:
        ValueError: If `k` is not a positive whole number.
    """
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
    """Cuts a batch into micro-batches of rows of similar length, and drops their trailing padding.

    Args:
        batch: As for `split`. Padding is cut where no field has anything in those columns.
        max_tokens: The most tokens in a micro-batch, padding included. A longer row goes alone.
        lengths: One length for each row, or a function of the batch that gives them. If it is left
            out, they come from `attention_mask`.
        trim: A function of `(micro_batch, length)` that cuts the padding, for other batches.
        rank, ranks: Each rank passes the same whole batch, and gets an equal share of the work.

    Returns:
        A list of this rank's micro-batches. Within each, rows keep their order.

    Raises:
        ValueError: As for `split`, if a number is out of range, or if the lengths cannot be found
            or are not one for each row.
        TypeError: As for `split`.
    """
    require_share(max_tokens, rank, ranks)
    fields, group = Fields(batch), groups_by_rank
    given = lengths(batch) if callable(lengths) else lengths
    if given is not None and len(given) != fields.rows:
        raise ValueError(f"Got {len(given)} lengths for a batch of {fields.rows} rows.")
    if trim is None:
        padding = Padding(batch, fields)
        given = _lengths_to_keep(padding, padding.lengths if given is None else given)
        # Images, for one, can be a flat list that is only as long as the batch by chance.
        group = groups_in_order if padding.has_other_matrices else group
    elif given is None:
        given = Padding(batch, fields).lengths

    def take(rows: list[int]) -> Batch:
        length = max(widths[row] for row in rows)
        return padding.take(rows, length) if trim is None else trim(fields.take(rows), length)

    # A model cannot run on zero columns, and under DDP every rank has to run it.
    widths = [max(length, 1) for length in torch.as_tensor(given).long().tolist()]
    groups = group(widths, max_tokens, _pass_cost(max_tokens), ranks)[rank]
    return [take(sorted(rows)) for rows in groups]


def _lengths_to_keep(padding: Padding, lengths: Lengths) -> Lengths:
    if padding.obstacle is None:
        return lengths
    warnings.warn(
        f"split_by_tokens keeps the padding, since {padding.obstacle} is as wide as the mask but "
        "does not end where the rows do. If it has one entry a token, set it to 0 on padding or "
        "pass trim=.",
        stacklevel=3,
    )
    return [padding.width] * len(lengths)


def _pass_cost(max_tokens: int) -> int:
    # A loader's worker cannot see that its parent has initialised CUDA.
    is_for_a_gpu = torch.cuda.is_available() if get_worker_info() else torch.cuda.is_initialized()
    if is_for_a_gpu:  # it often waits for the host, whatever a pass holds
        return max_tokens
    return min(_PASS_COST_ON_CPU, max_tokens // 16)  # a small budget says that tokens are dear


def require_share(max_tokens: int, rank: int, ranks: int) -> None:
    _require_positive("max_tokens", max_tokens)
    _require_positive("ranks", ranks)
    if rank not in range(ranks):
        raise ValueError(f"rank must be from 0 to {ranks - 1}, one below ranks, not {rank!r}.")


def _require_positive(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
