"""Cutting trailing padding off a micro-batch, where no field has anything in those columns."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accum_impls._batches.rows import RECORD, Fields, take_from
from accum_impls._containers import is_array, member, members_of, with_members
from accum_impls._objective import IGNORE_INDEX

MASK = "attention_mask"
# A sequence's fields by transformers' names, with a prefix or suffix as in rejected_input_ids.
_PER_TOKEN = re.compile(
    r"(.*?)(attention_mask|input_ids|inputs_embeds|token_type_ids|position_ids|offset_mapping"
    r"|special_tokens_mask|shift_labels|labels)(.*)"
)
_ON_THE_MASK = "_accum_impls_trim"


class Trim(NamedTuple):
    """What was cut off. It is kept on the mask, since a model takes no further key."""

    width: int
    highest_position: int
    fillers: dict[str, float | None]  # None where the columns held several values


class Padding:
    """Where the rows of a batch end. Leading padding stays: cutting it would shift positions."""

    def __init__(self, batch: Any, fields: Fields) -> None:
        mask = member(batch, MASK)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError(
                "split_by_tokens needs an attention_mask tensor of shape (rows, positions) in the "
                "batch, or both lengths= and trim=. Rows that are packed already need no split: "
                "pass the packs as the micro-batches."
            )
        self._fields = fields
        self.width: int = mask.shape[1]
        self._sequences = {
            name: value
            for name, value in (members_of(batch) or {}).items()
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape[1] == self.width
        }
        in_use = mask != 0
        for name, value in self._sequences.items():
            if (used := self._used_columns(name, value)) is not None:
                in_use = in_use | used.to(mask.device)
        self.lengths = (in_use * torch.arange(1, self.width + 1, device=mask.device)).amax(dim=1)
        self._is_padding = torch.arange(self.width, device=mask.device) >= self.lengths[:, None]
        self._cut: set[str] = set()
        # A field that is as wide as the mask, and cannot be shown to follow it.
        self.obstacle = self._first_obstacle()
        # One that cannot go into a pack, as the fields inside another container cannot.
        cut = {id(fields.by_path[path]) for path in self._cut} & {
            *map(id, self._sequences.values())
        }
        self.other_field = next((p for p, v in fields.by_path.items() if id(v) not in cut), None)
        self.has_other_matrices = any(
            path not in self._cut
            and not _PER_TOKEN.fullmatch(path)
            and isinstance(field, Tensor)
            and field.ndim > 1
            for path, field in fields.by_path.items()
        )
        self.record = trim_of(batch) or Trim(
            self.width,
            highest_position(batch) or 0,
            {name: self._filler(value) for name, value in self._sequences.items()},
        )

    def take(self, rows: list[int], length: int) -> Any:
        def cut(path: str, field: Any) -> Any:
            return take_from(field[:, :length] if path in self._cut else field, rows)

        piece = self._fields.map(cut)
        note_trim(piece, self.record)
        return piece

    def _used_columns(self, name: Any, value: Tensor) -> Tensor | None:
        """The mask of a second sequence, or a label on padding, which the full batch counts."""
        named = _PER_TOKEN.fullmatch(str(name))
        if named is None or value.ndim != 2:
            return None
        if named[2] == MASK:
            return value != 0
        return value != IGNORE_INDEX if named[2].endswith("labels") else None

    def _first_obstacle(self) -> str | None:
        known = {id(value) for name, value in self._sequences.items() if self._has_a_mask(name)}
        for path, field in self._fields.by_path.items():
            if not is_array(field):
                if all(isinstance(row, list | tuple) and len(row) == self.width for row in field):
                    return path
            elif id(field) in known or self._ends_with_the_rows(field):
                self._cut.add(path)
            elif self.width in field.shape[1:] or self._may_be_shifted(path, field):
                return path
        return None

    def _may_be_shifted(self, path: str, field: Any) -> bool:
        """As the log-probabilities of next tokens are, which have one column less."""
        return field.shape[1:2] == (self.width - 1,) and not _PER_TOKEN.fullmatch(path)

    def _has_a_mask(self, name: Any) -> bool:
        named = _PER_TOKEN.fullmatch(str(name))
        return named is not None and f"{named[1]}{MASK}{named[3]}" in self._sequences

    def _ends_with_the_rows(self, field: Any) -> bool:
        if not isinstance(field, Tensor) or field.shape[1:2] != (self.width,):
            return False
        if self.width in field.shape[2:] or self._filler(field) not in (0, IGNORE_INDEX):
            return False
        # One-hot rows and sparse features are zero there too, but seldom fill a row's last column.
        last = field[torch.arange(len(field)), (self.lengths - 1).clamp(min=0).to(field.device)]
        before = field[torch.arange(len(field)), (self.lengths - 2).clamp(min=0).to(field.device)]
        is_filled = ((last != 0) | (before != 0)).reshape(len(field), -1).any(dim=1)
        return 2 * int(is_filled.sum()) > len(field) or not field.any()

    def _filler(self, field: Tensor) -> float | None:
        values = field[self._is_padding.to(field.device)].flatten()
        if not len(values):
            return 0
        return values[0].item() if (values == values[0]).all() else None


def trim_of(batch: Any) -> Trim | None:
    values = getattr(member(batch, MASK), _ON_THE_MASK, None)
    if isinstance(record := member(batch, RECORD), dict) and record.get("origin"):
        values = record["origin"][0]
    return None if values is None else Trim(*values)


def note_trim(piece: Any, record: Trim | None) -> None:
    if record is not None and member(piece, MASK) is not None:
        setattr(member(piece, MASK), _ON_THE_MASK, tuple(record))  # torch.load takes no class


def width_of(batch: Any) -> int | None:
    for name in ("input_ids", "inputs_embeds", MASK):
        if isinstance(value := member(batch, name), Tensor) and value.ndim > 1:
            return value.shape[1]
    return None


def highest_position(batch: Any) -> int | None:
    if isinstance(positions := member(batch, "position_ids"), Tensor):
        return int(positions.max()) if positions.numel() else None
    width = width_of(batch)
    return None if width is None else width - 1


def untrimmed(batch: Any) -> Any | None:
    """With its padding back, or None if that cannot be made again."""
    record, members, width = trim_of(batch), dict(members_of(batch) or {}), width_of(batch)
    if record is None or width is None or not record.fillers.keys() <= members.keys():
        return None
    for name, filler in record.fillers.items():
        if filler is None:
            return None
        field = members[name]
        padding = field.new_full((len(field), record.width - width, *field.shape[2:]), filler)
        members[name] = torch.cat([field, padding], dim=1)
    return with_members(batch, members)
