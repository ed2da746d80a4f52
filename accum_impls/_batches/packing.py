"""`pack`, and the padded micro-batches that take the place of packs where those cannot run."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accum_impls._batches.bin_packing import packs_by_rank
from accum_impls._batches.packs import POSITIONS, Origin, Pack, Row, read_pack
from accum_impls._batches.rows import RECORD, Fields, row_count
from accum_impls._batches.splitting import require_share, split, split_by_tokens
from accum_impls._batches.trimming import MASK, Padding, note_trim, trim_of
from accum_impls._containers import member
from accum_impls._objective import IGNORE_INDEX


class _NotPackableError(Exception):
    pass


def pack(
    batch: Mapping[str, Any], max_tokens: int, *, rank: int = 0, ranks: int = 1
) -> list[dict[str, Any]]:
    """Cuts a batch into micro-batches for `causal_lm` whose rows lie end to end, with no padding.

    Args:
        batch: A mapping with `input_ids`, and as a rule `attention_mask` and `labels`. It may be
            padded on either side, or packed by a collator.
        max_tokens: The most tokens in a pack. A row that is longer goes alone.
        rank, ranks: Each rank passes the same whole batch, and gets an equal share of its tokens.

    Returns:
        The fewest packs that were found to hold the rows. A batch that packing would change, such
        as one with images or with a label on padding, is cut by `split_by_tokens`, with a warning.

    Raises:
        ValueError: If the batch has no `input_ids`, or a number is out of range.
    """
    require_share(max_tokens, rank, ranks)
    tokens = batch.get("input_ids", batch.get("inputs_embeds")) if hasattr(batch, "get") else None
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        raise ValueError(
            "pack needs a mapping with an input_ids tensor of shape (rows, positions). For other "
            "batches there is split_by_tokens."
        )
    try:
        whole = replace(read_pack(batch) or _without_padding(batch, tokens), max_tokens=max_tokens)
    except _NotPackableError as obstacle:
        warnings.warn(f"pack keeps the rows padded, since {obstacle}.", stacklevel=2)
        return _split(batch, max_tokens, rank=rank, ranks=ranks)
    groups = packs_by_rank(whole.lengths, max_tokens, ranks)[rank]
    return [whole.take(sorted(rows)).as_batch() for rows in groups]


def rows_of(batch: Any) -> int:
    """Of a micro-batch, which may be a piece of `pack`."""
    own = _own_pack(batch)
    return row_count(batch) if own is None else len(own.rows)


def split_rows(batch: Any, rows: int) -> list[Any]:
    """As `split`, also for a piece of `pack`."""
    if (own := _own_pack(batch)) is None:
        return split(batch, rows)
    numbers = range(len(own.rows))
    return [own.take(numbers[start : start + rows]).as_batch() for start in numbers[::rows]]


def _own_pack(batch: Any) -> Pack | None:
    return read_pack(batch) if isinstance(member(batch, RECORD), dict) else None


def unpack(packs: list[Pack]) -> list[dict[str, Any]]:
    """Padded micro-batches of the same budget, in which rows of like length meet."""
    pools: dict[str, list[Pack]] = {}
    for each in packs:
        pools.setdefault(repr((list(each.fields), each.shared, each.origin)), []).append(each)
    return [piece for pool in pools.values() for piece in _unpack_together(pool)]


def _unpack_together(packs: list[Pack]) -> list[dict[str, Any]]:
    width = max(each.width for each in packs)
    first, *others = (each.padded(width) for each in packs)
    joined = first | {
        name: torch.cat([each[name] for each in (first, *others)])
        for name in first.keys() - packs[0].shared.keys()
    }
    note_trim(joined, trim_of(first))
    return _split(joined, max(each.max_tokens or sum(each.lengths) for each in packs))


def _split(batch: Any, max_tokens: int, **share: int) -> list[dict[str, Any]]:
    if batch.get(MASK) is not None:
        return split_by_tokens(batch, max_tokens, **share)  # type: ignore[arg-type]
    rows, width = batch.get("input_ids", batch.get("inputs_embeds")).shape[:2]
    return split_by_tokens(batch, max_tokens, lengths=[width] * rows, trim=_whole, **share)


def _whole(piece: Any, length: int) -> Any:
    return piece


def _without_padding(batch: Mapping[str, Any], tokens: Tensor) -> Pack:
    has_mask = batch.get(MASK) is not None
    mask = batch[MASK] if has_mask else tokens.new_ones(tokens.shape[:2], dtype=torch.long)
    batch = {name: value for name, value in batch.items() if value is not None} | {MASK: mask}
    if getattr(mask, "shape", None) != tokens.shape[:2]:
        raise ValueError(
            "pack needs an attention_mask with one entry for each token. To keep a mask of your "
            "own, cut the batch with split."
        )
    if getattr(batch.get(POSITIONS), "shape", None) == (1, mask.shape[1]):
        batch[POSITIONS] = batch[POSITIONS].expand(mask.shape)
    found = Fields(batch)
    padding = Padding(batch, found)
    if padding.other_field is not None:
        raise _NotPackableError(f"{padding.other_field} does not have one entry a token")
    fields = {n: v for n, v in batch.items() if getattr(v, "ndim", 0) and n != MASK}
    shared = {n: v for n, v in batch.items() if n not in fields and n != MASK}
    ends = padding.lengths.clamp(min=1)  # a row that is all padding keeps one token
    columns = torch.where(mask.any(dim=1), ends - (mask != 0).sum(dim=1), 0)
    is_left = torch.arange(padding.width, device=mask.device) < columns[:, None]
    _require_plain_padding(batch, is_left, padding.lengths)
    firsts = [IGNORE_INDEX] * len(mask)
    if "labels" in fields:
        firsts = (
            fields["labels"].gather(1, columns[:, None].to(fields["labels"].device))[:, 0].tolist()
        )
    places = zip(columns.tolist(), ends.tolist(), firsts, strict=True)
    rows = [
        Row(number * padding.width + column, end - column, column, first)
        for number, (column, end, first) in enumerate(places)
    ]
    left = {n: _one_value(n, v[is_left]) for n, v in fields.items()} if is_left.any() else {}
    flat = {name: field.flatten(0, 1) for name, field in fields.items()}
    return Pack(flat, shared, rows, Origin(padding.record, left, has_mask))


def _require_plain_padding(batch: Mapping[str, Any], is_left: Tensor, ends: Tensor) -> None:
    mask = batch[MASK]
    is_inside = ~is_left & (torch.arange(mask.shape[1], device=mask.device) < ends[:, None])
    is_predicted_by_padding = ~is_inside
    is_predicted_by_padding[:, 1:] |= is_left[:, :-1]
    for name, is_off in (("labels", is_predicted_by_padding), ("shift_labels", mask == 0)):
        if name in batch and (batch[name][is_off | (mask == 0)] != IGNORE_INDEX).any():
            raise _NotPackableError(
                f"a target in {name} lies on padding or is predicted from it. Set the label of "
                f"padding, and of the first token after left padding, to {IGNORE_INDEX}"
            )
    if (mask != is_inside).any():
        raise _NotPackableError("attention_mask has more than ones between a row's two ends")


def _one_value(name: str, values: Tensor) -> float:
    first = values.flatten()[0]
    if (values != first).any():
        raise _NotPackableError(f"{name} has several values on the left padding")
    return first.item()
