"""A causal language model on rows of tokens."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_bench.catalogue import TUNED
from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row, deal, window_rows
from accum_bench.results.schema import Piece
from accum_bench.workloads import huggingface
from accum_bench.workloads.recipe import TextRecipe
from accum_bench.workloads.transformer import Transformer
from accum_impls import Objective, causal_lm
from accum_impls.bench_api import IGNORE_INDEX, Precision, read_pack

# Keeps k the same on all ranks when the batch does not divide, as a sampler's padding does.
_NO_TARGETS = Row([0, 0], first_target=2)
_POSITIONS_AT_ONCE = 8192  # in the oracle, whose logits are in float64


@dataclass(frozen=True)
class TextWork:
    recipe: TextRecipe

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)  # random weights have to be the oracle's in every launch
        if not isinstance(source := self.recipe.model, str):
            return Transformer(source).train()
        return huggingface.load_model(source, keeps_dropout=self.recipe.keeps_dropout).train()

    def rows(self, batch: int, window: int) -> list[Row]:
        return window_rows(self.recipe.rows, batch, window)

    def few_rows(self) -> list[Row]:
        return [Row(self.recipe.rows[0].ids[:8], first_target=1)]

    def collate(self, rows: list[Row]) -> Batch:
        return collate(rows)

    def micro_batches(self, rows: list[Row], size: int, rank: int, ranks: int) -> list[Batch]:
        """Each is padded to its own longest row. The window's longest would flatter `tuned`."""
        dealt = deal(rows, ranks)
        starts = range(0, size * math.ceil(len(dealt[0]) / size), size)
        return [collate(dealt[rank][start : start + size] or [_NO_TARGETS]) for start in starts]

    def objective(self, strategy: str, ranks: int, precision: Precision) -> Objective:
        # A balance loss is measured, and fails its check against the oracle.
        return causal_lm(chunked_head=strategy == TUNED, per_micro_batch_statistics=True)

    def mean_loss(
        self, rows: list[Row], device: torch.device, precision: Precision
    ) -> Callable[[nn.Module], Tensor]:
        """The model's own loss, so that the oracle shares nothing with causal_lm()."""
        batch = {name: value.to(device) for name, value in collate(rows).items()}
        return lambda model: model(**batch)["loss"]

    def shares(
        self, rows: list[Row], device: torch.device, precision: Precision
    ) -> list[Callable[[nn.Module], Tensor]]:
        """Only the built-in model is known to add up over rows, so any other gets them at once."""
        rows_a_part = _POSITIONS_AT_ONCE // max(len(row.ids) for row in rows)
        if isinstance(self.recipe.model, str) or len(rows) <= rows_a_part:
            return [self.mean_loss(rows, device, precision)]
        rows, size = sorted(rows, key=lambda row: len(row.ids)), max(1, rows_a_part)

        def share(part: list[Row], model: nn.Module) -> Tensor:
            weight = sum(row.targets for row in part) / sum(row.targets for row in rows)
            return self.mean_loss(part, device, precision)(model) * weight

        return [partial(share, rows[start : start + size]) for start in range(0, len(rows), size)]

    def split_and_whole(
        self, rows: list[Row], twin: nn.Module, device: torch.device
    ) -> tuple[float, None]:
        summed = sum(self.mean_loss([r], device, "fp64")(twin).item() * r.targets for r in rows)
        return summed / sum(row.targets for row in rows), None

    def checking(self, precision: Precision) -> AbstractContextManager[Any]:
        return nullcontext()  # the float64 twin widens its own forward, and dropout is off

    def piece(self, batch: Batch) -> Piece:
        if (pack := read_pack(batch)) is not None:
            by_row = (batch["labels"][0] != IGNORE_INDEX).split(pack.lengths)
            tokens, targets = sum(pack.lengths), torch.stack([*map(torch.sum, by_row)]).tolist()
            return Piece(width=tokens, tokens=tokens, targets_by_row=targets, is_packed=True)
        return Piece(
            width=batch["input_ids"].shape[1],
            tokens=int(batch["attention_mask"].sum()),
            targets_by_row=(batch["labels"] != IGNORE_INDEX).sum(dim=1).tolist(),
        )
