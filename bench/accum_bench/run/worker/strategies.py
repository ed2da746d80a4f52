"""The code behind each name in the catalogue, and the batches that it is given."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

import accum_impls
from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, TUNED, is_users_own
from accum_bench.user_code.loader import load_own_strategy
from accum_bench.workloads.runtime.base import Work, placed
from accum_bench.workloads.runtime.text import TextWork
from accum_impls import Objective, WholeBatchObjective, WindowResult
from accum_impls.bench_api import (
    Interception,
    Precision,
    Ranks,
    Widening,
    Window,
    autocast,
    mean_loss,
    recut,
    takes_scaler,
    uncompiled,
    without_dropout,
)


def undivided(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: Objective,
    *,
    scaler: GradScaler | None = None,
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
    GRAD_CACHED: accum_impls.grad_cached,
    "undivided": undivided,
    FULL_BATCH: accum_impls.token_normalized,  # k = 1, but the ranks' counts still differ
}


@dataclass(frozen=True)
class ConfiguredStrategy:
    name: str
    micro_batch: int
    work: Work
    sync_each: bool = False
    ranks: int = 1
    widening: Widening | None = None  # of a user's strategy, while its logic is checked

    @property
    def takes_scaler(self) -> bool:
        return not is_users_own(self.name) or takes_scaler(load_own_strategy(self.name))

    def load(self, rows: list[Any], rank: int = 0) -> list[Any]:
        """What a data loader would hand this rank, on the CPU. It is not timed."""
        if self.name == TUNED:  # it finds its own share
            return [(self.work.collate(rows), rank)]
        size = math.ceil(len(rows) / self.ranks) if self.name == FULL_BATCH else self.micro_batch
        return self.work.micro_batches(rows, size, rank, self.ranks)

    def split(self, loaded: list[Any]) -> list[Any]:
        if self.name != TUNED:
            return loaded
        assert isinstance(self.work, TextWork)
        batch, rank = loaded[0]
        budget = self.micro_batch * self.work.recipe.max_length
        return accum_impls.pack(batch, budget, rank=rank, ranks=self.ranks)

    def as_run(self, model: nn.Module, loaded: list[Any]) -> list[Any]:
        """The micro-batches that reach the model, which may not take packs."""
        if self.name != TUNED:
            return loaded
        objective = self.work.objective(self.name, self.ranks, "fp32")
        return recut(model, self.split(loaded), objective, Ranks(model))

    @contextmanager
    def checking(self, precision: Precision) -> Iterator[set[torch.dtype]]:
        """Yields a set that gets the dtypes in which a user's strategy computes."""
        if not is_users_own(self.name):
            with self.work.checking(precision):
                yield set()
            return
        intercepting = self.widening.active if self.widening else Interception
        with uncompiled(), intercepting(without_dropout) as mode:
            yield mode.dtypes

    def accumulate(
        self, model: nn.Module, loaded: list[Any], precision: Precision, scaler: GradScaler | None
    ) -> None:
        device, pieces = next(model.parameters()).device, self.split(loaded)
        objective = self.work.objective(self.name, self.ranks, precision)
        if is_users_own(self.name):
            strategy = load_own_strategy(self.name)
            objective = _in_the_model(objective, self.widening) if self.widening else objective
        else:
            is_cached = isinstance(objective, WholeBatchObjective)
            strategy = STRATEGIES[GRAD_CACHED if is_cached else self.name]
        if is_users_own(self.name) or not isinstance(self.work, TextWork):
            pieces = [placed(piece, device, precision) for piece in pieces]  # as causal_lm() does
        options: dict[str, Any] = {"sync_each": True} if self.sync_each else {}
        if scaler is not None and scaler.is_enabled():
            options["scaler"] = scaler
        with autocast(precision, device):
            strategy(model, pieces, objective, **options)


def _in_the_model(objective: Any, widening: Widening) -> Any:
    """So that the objective's casts are not taken for the strategy's."""
    return type(objective)(*(widening.in_the_model()(each) for each in vars(objective).values()))
