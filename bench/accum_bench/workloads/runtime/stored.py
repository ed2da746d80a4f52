"""A built-in task or a user's own workload, with the weights and batches that were stored."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, is_users_own
from accum_bench.results.schema import Piece
from accum_bench.workloads import parts
from accum_bench.workloads.recipe import StoredRecipe
from accum_bench.workloads.runtime.base import placed
from accum_bench.workloads.snapshot import attention_mask_of, counts_by_row
from accum_impls import Objective, WholeBatchObjective
from accum_impls.bench_api import (
    Interception,
    Precision,
    copy_of,
    copy_of_batch,
    counting_in_float64,
    counts_in,
    row_count,
    sums_in,
    switch_off_dropout,
    take_rows,
    tensors_in,
    widened,
    without_dropout,
)


class StoredRow(NamedTuple):
    window: Any
    number: int


class StoredWork:
    def __init__(self, recipe: StoredRecipe) -> None:
        self._parts = parts.build(recipe.source, recipe.shape)  # first, for its classes
        weights, self._windows = torch.load(recipe.file, "cpu", weights_only=False)
        self._parts.model.load_state_dict(weights)
        self._keeps_dropout = recipe.keeps_dropout
        if recipe.only_the_largest:
            self._windows = {
                size: [max(each, key=lambda batch: sum(t.nbytes for t in tensors_in(batch)))]
                for size, each in self._windows.items()
            }

    @property
    def original(self) -> nn.Module:
        return self._parts.model

    def build_model(self) -> nn.Module:
        model = copy_of(self._parts.model)
        return model if self._keeps_dropout else switch_off_dropout(model)

    def rows(self, batch: int, window: int) -> list[StoredRow]:
        stored = self._windows.get(batch, next(iter(self._windows.values())))[window]
        return [StoredRow(stored, row) for row in islice(cycle(range(row_count(stored))), batch)]

    def few_rows(self) -> list[StoredRow]:
        return self.rows(2, 0)  # BatchNorm refuses a single row

    def collate(self, rows: list[StoredRow]) -> Any:
        return take_rows(rows[0].window, [row.number for row in rows])

    def micro_batches(self, rows: list[StoredRow], size: int, rank: int, ranks: int) -> list[Any]:
        """Ranks take neighbouring rows, since a loss of the whole batch may depend on the order."""
        own = rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks]
        return [self.collate(own[start : start + size]) for start in range(0, len(own), size)]

    def objective(self, strategy: str, ranks: int, precision: Precision) -> Any:
        given = self._parts.objective
        if isinstance(given, Objective):
            is_wide = precision == "fp64"
            return Objective(given.loss, counting_in_float64(given.count)) if is_wide else given
        is_cached = strategy == GRAD_CACHED or (strategy == FULL_BATCH and ranks > 1)
        return given if is_cached or is_users_own(strategy) else _on_each_micro_batch(given)

    def mean_loss(
        self, rows: list[StoredRow], device: torch.device, precision: Precision
    ) -> Callable[[nn.Module], Tensor]:
        batch = placed(self.collate(rows), device, precision)
        loss = self._parts.reference or (lambda model, whole: self._loss_of(model, [whole]))
        return lambda model: loss(model, copy_of_batch(batch))

    def split_and_whole(
        self, rows: list[StoredRow], twin: nn.Module, device: torch.device
    ) -> tuple[float, float]:
        step = 2 if len(rows) > 3 else 1  # BatchNorm refuses a single row
        bounds = [*range(0, len(rows) - step + 1, step), len(rows)]
        apart = [rows[start:end] for start, end in pairwise(bounds)]
        on_device = partial(placed, device=device, precision="fp64")
        split, whole = (
            self._loss_of(twin, [on_device(self.collate(each)) for each in groups]).item()
            for groups in (apart, [rows])
        )
        return split, whole

    def checking(self, precision: Precision) -> AbstractContextManager[Any]:
        return widened() if precision == "fp64" else Interception(without_dropout)

    def piece(self, batch: Any) -> Piece:
        first, *others = counts_by_row(self.objective("", 1, "fp64"), batch)
        mask = attention_mask_of(batch)
        return Piece(
            width=1 if mask is None else mask[0].numel(),
            tokens=len(first) if mask is None else int(mask.count_nonzero()),
            targets_by_row=first,
            further_terms=others,
        )

    def _loss_of(self, model: nn.Module, batches: list[Any]) -> Tensor:
        """The right answer by its definition, with none of the strategies' arithmetic."""
        given = self._parts.objective
        if isinstance(given, WholeBatchObjective):
            encoded = [given.encode(model, batch) for batch in batches]
            return given.loss(tree_map(lambda *each: torch.cat(each), *encoded))
        counts = [counts_in(counting_in_float64(given.count)(batch)) for batch in batches]
        shares = []
        for batch in batches:
            for name, summed in sums_in(given.loss(model, batch)).items():
                if name not in counts[0]:
                    raise ValueError(f"the loss has a term {name!r} that the count lacks")
                total = sum(each.get(name, 0) for each in counts)
                shares.append(summed.double() * (1 / total if total else 0))
        return torch.stack(shares).sum()


def _on_each_micro_batch(whole: WholeBatchObjective) -> Objective:
    """What a loop that knows no better does: the loss sees one micro-batch at a time."""
    return Objective(
        lambda model, batch: whole.loss(whole.encode(model, batch)) * row_count(batch), row_count
    )
