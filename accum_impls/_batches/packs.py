"""Rows that lie end to end, as `pack` or a collator leaves them, and the way back to padding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accum_impls._batches.rows import PACKED_BOUNDS, RECORD
from accum_impls._batches.trimming import MASK, Trim, note_trim
from accum_impls._objective import IGNORE_INDEX

POSITIONS = "position_ids"
_TOKENS = ("input_ids", "inputs_embeds")
# These only say where the rows end, and are made anew for each pack.
_LAYOUT = {*PACKED_BOUNDS, "cu_seq_lens_k", "max_length_q", "max_length_k", "max_seqlen", "seq_idx"}


class Row(NamedTuple):
    at: int  # its first token, in the pack's fields
    length: int
    column: int = 0  # where it began in the padded batch
    first_label: int = IGNORE_INDEX  # which the row before must not predict


class Origin(NamedTuple):
    """What the padded batch had that its packs lack."""

    trim: Trim
    left_fillers: dict[str, float]
    has_mask: bool


@dataclass(frozen=True)
class Pack:
    fields: dict[str, Tensor]  # flat, with one entry a token; position_ids only if they were given
    shared: dict[str, Any]
    rows: list[Row]
    origin: Origin | None = None  # a collator's rows were never padded
    max_tokens: int | None = None

    @property
    def lengths(self) -> list[int]:
        return [row.length for row in self.rows]

    @property
    def width(self) -> int:
        """Of these rows, padded."""
        return max(row.column + row.length for row in self.rows)

    @property
    def full_width(self) -> int:
        """Of the batch that they came from."""
        return self.width if self.origin is None else self.origin.trim.width

    @property
    def counts_from_zero(self) -> bool:
        """Whether the position_ids that were given are 0, 1, 2 and so on in each row."""
        given = self.fields[POSITIONS].tolist()
        return all(given[row.at : row.at + row.length] == [*range(row.length)] for row in self.rows)

    def take(self, rows: Iterable[int]) -> "Pack":
        return replace(self, rows=[self.rows[each] for each in rows])

    def tokens(self) -> dict[str, Tensor]:
        """Each field, and position_ids, as one row."""
        batch = {
            name: torch.cat([field[row.at : row.at + row.length] for row in self.rows])[None]
            for name, field in self.fields.items()
        }
        bounds = [0, *accumulate(self.lengths)]
        device = next(iter(batch.values())).device
        if "labels" in batch:
            batch["labels"][0, bounds[:-1]] = IGNORE_INDEX
        if POSITIONS not in batch:
            places = [n for row in self.rows for n in range(row.column, row.column + row.length)]
            batch[POSITIONS] = torch.tensor([places]).to(device, non_blocking=device.type != "cpu")
        return batch

    def as_batch(self) -> dict[str, Any]:
        """As transformers' DataCollatorWithFlattening has it, with a record for the way back."""
        # Plain values, which outlast a loader's workers, torch.load and a move to the GPU.
        record = {
            "rows": [row[1:] for row in self.rows],
            "has_positions": POSITIONS in self.fields,
            "origin": self.origin and (tuple(self.origin.trim), *self.origin[1:]),
            "max_tokens": self.max_tokens,
        }
        return self.tokens() | self.shared | layout_of(self.lengths) | {RECORD: record}

    def padded(self, width: int | None = None) -> dict[str, Any]:
        """The same rows as an ordinary batch."""
        shape = len(self.rows), width or self.width
        right = {} if self.origin is None else self.origin.trim.fillers
        left = {} if self.origin is None else self.origin.left_fillers
        device = next(iter(self.fields.values())).device
        batch = {MASK: torch.zeros(shape, dtype=torch.long, device=device)}
        for name, field in self.fields.items():
            filler = IGNORE_INDEX if name.endswith("labels") else right.get(name) or 0
            batch[name] = field.new_full((*shape, *field.shape[1:]), filler)
        for number, (at, length, column, first_label) in enumerate(self.rows):
            batch[MASK][number, column : column + length] = 1
            for name, field in self.fields.items():
                batch[name][number, column : column + length] = field[at : at + length]
                if column:
                    batch[name][number, :column] = left[name]
            if "labels" in batch:
                batch["labels"][number, column] = first_label
        if self.origin is not None and not self.origin.has_mask:
            del batch[MASK]
        elif self.origin is not None:
            note_trim(batch, self.origin.trim)
        return batch | self.shared


def layout_of(lengths: list[int]) -> dict[str, Any]:
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    longest = dict.fromkeys(["max_length_q", "max_length_k"], max(lengths))
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **longest}


def read_pack(batch: Any) -> Pack | None:
    """None for a batch that is not packed. With a collator's batch on a GPU, the host waits."""
    if not isinstance(batch, Mapping):
        return None
    tokens = next((batch[name] for name in _TOKENS if batch.get(name) is not None), None)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return None
    record = batch.get(RECORD)
    rows = _recorded_rows(record) if record else _collated_rows(batch, tokens.shape[:2])
    if rows is None:
        return None
    fields, shared = _contents(batch, tokens.shape[:2])
    if not record:
        if POSITIONS in fields and Pack(fields, shared, rows).counts_from_zero:
            del fields[POSITIONS]  # a model may number a row's positions otherwise, as RoBERTa does
        return Pack(fields, shared, rows)
    if tokens.shape[:2] != (1, rows[-1].at + rows[-1].length):
        raise ValueError("This pack was cut or padded after pack() made it. Do that before.")
    if not record["has_positions"]:
        del fields[POSITIONS]
    origin = record["origin"] and Origin(Trim(*record["origin"][0]), *record["origin"][1:])
    return Pack(fields, shared, rows, origin, record["max_tokens"])


def _recorded_rows(record: Mapping[str, Any]) -> list[Row]:
    places = accumulate((row[0] for row in record["rows"]), initial=0)
    return [Row(at, *row) for at, row in zip(places, record["rows"], strict=False)]


def _contents(
    batch: Mapping[str, Any], shape: torch.Size
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    fields, shared = {}, {}
    for name, value in batch.items():
        if name in (*_LAYOUT, MASK, RECORD) or value is None:
            continue
        if not isinstance(value, Tensor) or value.ndim == 0:
            shared[name] = value
        elif value.shape[:2] == shape:
            fields[name] = value.flatten(0, 1)
        else:
            raise ValueError(
                f"This batch is packed, but {name} does not have one entry a token, so its rows "
                "cannot be kept apart. Pad the rows, or write an Objective for this batch."
            )
    return fields, shared


def _collated_rows(batch: Mapping[str, Any], shape: torch.Size) -> list[Row] | None:
    mask = batch.get(MASK)
    positions: Any = batch.get(POSITIONS)
    bounds = next((batch[name] for name in PACKED_BOUNDS if batch.get(name) is not None), None)
    if mask is not None and getattr(mask, "shape", None) != shape:
        return None  # the mask itself says which tokens meet
    has_positions = isinstance(positions, Tensor) and positions.shape == shape
    numbers = [each for each in (batch.get("seq_idx"), mask) if each is not None]
    # Nearly every batch has a mask, so that alone must not make the host wait.
    is_worth_reading = batch.get("seq_idx") is not None or (mask is not None and mask.is_cpu)
    if bounds is None and (positions.is_meta if has_positions else not is_worth_reading):
        return None
    is_real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    begins = torch.zeros(shape, dtype=torch.bool)
    if bounds is not None:
        inner = [at for at in torch.as_tensor(bounds).flatten().tolist() if at < shape.numel()]
        begins.view(-1)[inner] = True
    elif has_positions and is_real.any():
        begins = (on_host := positions.cpu()) == on_host[is_real].min()  # RoBERTa's count from 2
    for each in map(Tensor.cpu, numbers):  # a mask may number the rows: 1, 1, 2, 2, 2, 0
        begins[:, 1:] |= each[:, 1:] > each[:, :-1].cummax(dim=1).values
    is_first = is_real & (is_real.cumsum(dim=1) == 1)
    if bounds is None and not _looks_packed(batch, begins & is_real, is_first):
        return None
    is_real = is_real.flatten()
    edges = (begins | is_first).flatten()
    edges[1:] |= is_real[1:] != is_real[:-1]
    places = [*edges.nonzero().flatten().tolist(), len(edges)]
    return [Row(at, end - at) for at, end in pairwise(places) if is_real[at]]


def _looks_packed(batch: Mapping[str, Any], begins: Tensor, is_first: Tensor) -> bool:
    restarts, mask = begins & ~is_first, batch.get(MASK)
    labels: Any = batch.get("labels")
    if not restarts.any():  # a collator may have flattened a single row
        is_bare = mask is None and len(begins) == 1 and labels is not None and begins[0, 0]
        return bool(is_bare and labels[0, 0] == IGNORE_INDEX)
    # Under a plain mask, positions that start again may be meant to see the tokens before them.
    if mask is None or labels is None or mask.max() > 1:
        return True
    return bool((labels.cpu()[restarts] == IGNORE_INDEX).all())
