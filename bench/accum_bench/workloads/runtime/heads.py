"""A classifier, a masked language model or seq2seq, trained with the model's own loss."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from accum_bench.data.collate import Batch
from accum_bench.data.heads import SEQ2SEQ, SEQUENCE
from accum_bench.data.heads.labels import ONE_CLASS
from accum_bench.data.heads.rows import HeadRow
from accum_bench.data.rows import deal, window_rows
from accum_bench.results.schema import Piece
from accum_bench.workloads import huggingface
from accum_bench.workloads.recipe import HeadRecipe
from accum_bench.workloads.runtime.base import placed
from accum_impls import Objective
from accum_impls.bench_api import (
    IGNORE_INDEX,
    Interception,
    Precision,
    copy_of_batch,
    switch_off_dropout,
    widened,
    without_dropout,
)


@dataclass(frozen=True)
class HeadWork:
    recipe: HeadRecipe

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)  # a new head has to be the oracle's in every launch
        own = self.recipe
        model = huggingface.load_model(
            own.model, own.head, own.settings, keeps_dropout=own.keeps_dropout
        ).train()
        return model if own.keeps_dropout else switch_off_dropout(model)

    def rows(self, batch: int, window: int) -> list[HeadRow]:
        return window_rows(self.recipe.rows, batch, window)

    def few_rows(self) -> list[HeadRow]:
        return self.rows(2, 0)

    def collate(self, rows: list[HeadRow]) -> Batch:
        """Padded to the longest of these rows."""
        settings = self.recipe.settings
        batch = {
            "input_ids": self._padded([row.ids for row in rows], settings["pad_token_id"]),
            "attention_mask": self._padded([[1] * len(row.ids) for row in rows], 0),
        }
        if any(row.types for row in rows):
            types = [row.types or [0] * len(row.ids) for row in rows]
            batch["token_type_ids"] = self._padded(types, 0)
        labels = [row.labels for row in rows]
        if self.recipe.head != SEQUENCE:
            return batch | {"labels": self._padded(labels, IGNORE_INDEX)}
        dtype = torch.long if settings["problem_type"] == ONE_CLASS else torch.float32
        return batch | {"labels": torch.tensor(labels, dtype=dtype).squeeze(1)}

    def micro_batches(self, rows: list[HeadRow], size: int, rank: int, ranks: int) -> list[Batch]:
        own = deal(rows, ranks)[rank]
        return [self.collate(own[start : start + size]) for start in range(0, len(own), size)]

    def objective(self, strategy: str, ranks: int, precision: Precision) -> Objective:
        """If the model divides by another count, the rows do not add up, and the check says so."""
        count = self._count
        return Objective(lambda model, batch: model(**batch).loss * count(batch), count)

    def mean_loss(
        self, rows: list[HeadRow], device: torch.device, precision: Precision
    ) -> Callable[[nn.Module], Tensor]:
        batch = placed(self.collate(rows), device, precision)
        return lambda model: model(**copy_of_batch(batch)).loss  # some write into their labels

    def split_and_whole(
        self, rows: list[HeadRow], twin: nn.Module, device: torch.device
    ) -> tuple[float, None]:
        summed = sum(self.mean_loss([r], device, "fp64")(twin).item() * r.targets for r in rows)
        return summed / sum(row.targets for row in rows), None

    def checking(self, precision: Precision) -> AbstractContextManager[Any]:
        return widened() if precision == "fp64" else Interception(without_dropout)

    def piece(self, batch: Batch) -> Piece:
        """A decoder's tokens count beside the encoder's."""
        mask, labels = batch["attention_mask"], batch["labels"]
        width, tokens, targets = mask.shape[1], int(mask.sum()), [1] * len(mask)
        if self.recipe.head != SEQUENCE:
            targets = (labels != IGNORE_INDEX).sum(dim=1).tolist()
        if self.recipe.head == SEQ2SEQ:
            width, tokens = width + labels.shape[1], tokens + sum(targets)
        return Piece(width=width, tokens=tokens, targets_by_row=[*targets])

    def _count(self, batch: Batch) -> Tensor | int:
        labels = batch["labels"]
        return len(labels) if self.recipe.head == SEQUENCE else (labels != IGNORE_INDEX).sum()

    def _padded(self, rows: Sequence[Sequence[float]], value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, True, value, "left" if self.recipe.pads_left else "right")
