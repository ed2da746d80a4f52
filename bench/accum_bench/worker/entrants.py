"""The code behind each name in the catalogue, and the batches that it is given."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

import accum_impls
from accum_bench.catalogue import FULL_BATCH, TUNED
from accum_bench.data.rows import Row, deal
from accum_impls import Objective, WindowResult
from accum_impls.objective import IGNORE_INDEX
from accum_impls.terms import mean_loss
from accum_impls.verify.precision import Precision, autocast
from accum_impls.window import Window

Batch = dict[str, Tensor]

# Keeps k the same on all ranks when the batch does not divide, as a sampler's padding does.
_NO_TARGETS = Row([0, 0], first_target=2)


def undivided(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None,
) -> WindowResult:
    """A common mistake, kept for comparison: the means are summed, so k times too large."""
    window = Window(model, micro_batches, objective, scaler, None)
    for batch, syncs in window:
        with window.ranks.average_gradients(syncs):
            window.backward(mean_loss(window.forward(batch), window.counts(batch)))
    return window.result()


STRATEGIES: dict[str, Callable[..., WindowResult]] = {
    "naive": accum_impls.naive,
    "no_sync": accum_impls.no_sync,
    "loss_scaled": accum_impls.loss_scaled,
    "token_normalized": accum_impls.token_normalized,
    "fused": accum_impls.fused,
    TUNED: accum_impls.fused,
    "undivided": undivided,
    FULL_BATCH: accum_impls.token_normalized,  # k = 1, but the ranks' counts still differ
}


def collate(rows: list[Row]) -> Batch:
    """Padded on the right to the longest of these rows."""
    input_ids = torch.zeros(len(rows), max(len(row.ids) for row in rows), dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, IGNORE_INDEX)
    for index, (ids, first_target) in enumerate(rows):
        input_ids[index, : len(ids)] = torch.tensor(ids)
        attention_mask[index, : len(ids)] = 1
        labels[index, first_target : len(ids)] = input_ids[index, first_target : len(ids)]
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


@dataclass(frozen=True)
class Entrant:
    name: str
    micro_batch: int
    max_length: int

    def load(self, rows: list[Row], rank: int = 0, ranks: int = 1) -> list[Batch]:
        """What a data loader would hand this rank, on the CPU. It is not timed.

        Each micro-batch is padded to its own longest row. Padding it to the window's longest
        would make `tuned` look better than it is.
        """
        dealt = deal(rows, ranks)
        if self.name in (TUNED, FULL_BATCH):
            return [collate(dealt[rank])]
        size, k = self.micro_batch, math.ceil(len(dealt[0]) / self.micro_batch)
        return [collate(dealt[rank][i * size : (i + 1) * size] or [_NO_TARGETS]) for i in range(k)]

    def split(self, loaded: list[Batch]) -> list[Batch]:
        if self.name == TUNED:
            return accum_impls.split_by_tokens(loaded[0], self.micro_batch * self.max_length)
        return loaded

    def accumulate(
        self, model: nn.Module, loaded: list[Batch], precision: Precision, scaler: GradScaler | None
    ) -> None:
        objective = accum_impls.causal_lm(chunked_head=self.name == TUNED)
        with autocast(precision, next(model.parameters()).device):
            STRATEGIES[self.name](model, self.split(loaded), objective, scaler=scaler)
