"""What runs in a fresh process: one framework's settings on the planned model, in float64."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from accum_bench.data.rows import Row
from accum_bench.frameworks.harness import RANKS, Run
from accum_bench.report.phrases import relative_error
from accum_bench.run.plan.settings import TRAINER, Outcome, Setting
from accum_bench.workloads.recipe import (
    Counts,
    Recipe,
    StoredRecipe,
    TextRecipe,
    most_ragged_window,
)
from accum_bench.workloads.runtime.base import Work, placed
from accum_bench.workloads.runtime.kinds import work_of
from accum_impls import make_exact
from accum_impls.bench_api import (
    Column,
    Gradient,
    Sample,
    compare,
    float64_copy,
    gradient_of,
    judge_logic,
    name_weighting,
    oracle_of,
    sketch,
    worst_error,
)

_CPU = torch.device("cpu")
# A framework's arithmetic is the same beyond these, and float64 on a CPU is slow.
_MOST_ROWS, _MOST_K, _FEW_TARGETS = 2, 4, 16


def check_settings(
    framework: str, settings: list[Setting], recipe: Recipe, windows: int, users_folder: Path
) -> list[Outcome]:
    """One outcome for each setting, until make_exact was tried and one is exact."""
    os.chdir(users_folder)  # their code may read files by relative paths
    work = work_of(recipe)
    model, outcomes = work.build_model(), []
    for setting in settings:
        small = replace(setting, rows=min(setting.rows, _MOST_ROWS), k=min(setting.k, _MOST_K))
        rows, counts = _window(work, recipe, setting.batch * RANKS, windows, small.batch * RANKS)
        with work.checking("fp64"):
            outcomes.append(_Trial(work, float64_copy(model), rows, counts, small).judge(framework))
        verdicts = [each.verdict for each in outcomes]
        if verdicts[0] == "inconclusive" or (len(verdicts) > 1 and "pass" in verdicts):
            break
    return outcomes


def _window(
    work: Work, recipe: Recipe, batch: int, windows: int, size: int
) -> tuple[list[Any], list[Counts]]:
    """The rows with the fewest and the most targets, in order, so that none cancel by chance."""
    if not isinstance(recipe, StoredRecipe):
        rows, counts = work.rows(batch * windows, 0), recipe.counts(batch * windows, 0)
    else:
        window = most_ragged_window(recipe, batch, windows)
        rows, counts = work.rows(batch, window), recipe.counts(batch, window)
    order = sorted(range(len(rows)), key=counts.__getitem__)
    chosen = order[: size // 2] + order[len(order) - (size - size // 2) :]
    if not isinstance(recipe, TextRecipe):
        return [rows[n] for n in chosen], [counts[n] for n in chosen]
    # Cut short, with counts that differ wherever they did. The first token has a label, as
    # with labels = input_ids: no loss uses it, but Trainer may count it.
    distinct = sorted({rows[n].targets for n in chosen})
    kept = [min(t := rows[n].targets, _FEW_TARGETS + distinct.index(t)) for n in chosen]
    short = [Row(rows[n].ids[-t - 1 :], 0) for n, t in zip(chosen, kept, strict=True)]
    return short, [(t,) for t in kept]


class _Output(NamedTuple):  # DDP has to find the loss in it
    loss: Tensor


class _MeanLoss(nn.Module):
    """The usual training step, for any workload: the mean loss of the rows with these numbers."""

    def __init__(self, work: Work, twin: nn.Module, rows: list[Any]) -> None:
        super().__init__()
        self.twin, self._work, self._rows = twin, work, rows

    def forward(self, number: Tensor) -> _Output:
        rows = [self._rows[each] for each in number.tolist()]
        return _Output(self._work.mean_loss(rows, _CPU, "fp64")(self.twin))


@dataclass(frozen=True)
class _Trial:
    work: Work
    twin: nn.Module
    rows: list[Any]
    counts: list[Counts]
    setting: Setting

    def judge(self, framework: str) -> Outcome:
        oracle = self._gradient(self.rows)
        if not any(each.any() for each in oracle.values()):  # anything would equal it
            return Outcome("inconclusive", "the full batch's gradient is zero on the checked rows")
        if framework == TRAINER and not self._returns_its_loss():
            return Outcome("inconclusive", "model(**batch) does not return this workload's loss")
        try:
            observed = self._train(framework)
        except ValueError as refusal:
            if not self.setting.uses_make_exact:
                raise
            return Outcome("inconclusive", str(refusal))
        error = (comparison := compare(observed, oracle)).error
        if (judged := judge_logic(error, worst_error(comparison))).verdict != "fail":
            return Outcome(judged.verdict, judged.reason)
        how_far = f"On a few rows, its gradient's error is {relative_error(error)}."
        return Outcome("fail", self._cause(observed) or how_far)

    def _gradient(self, rows: list[Any]) -> Gradient:
        return oracle_of(self.twin, [self.work.mean_loss(rows, _CPU, "fp64")]).gradient

    def _batch(self, rows: list[Any]) -> Any:
        return placed(self.work.collate(rows), _CPU, "fp64")

    def _collate(self, items: list[dict[str, int]]) -> Any:
        return self._batch([self.rows[each["number"]] for each in items])

    @torch.no_grad()
    def _returns_its_loss(self) -> bool:
        if not isinstance(batch := self._batch(self.rows), Mapping):
            return False
        try:
            output = self.twin(**batch)
        except TypeError:
            return False
        loss = output.get("loss") if isinstance(output, Mapping) else None
        due = self.work.mean_loss(self.rows, _CPU, "fp64")(self.twin)
        return loss is not None and torch.allclose(loss, due)

    def _train(self, framework: str) -> Gradient:
        """The gradient that the framework hands to the optimizer."""
        model, options, gradients = self.twin, {}, []
        if framework == TRAINER:  # it looks at the model's class and signature, and at the labels
            options["kind"] = partial(transformers.Trainer, data_collator=self._collate)
        else:
            model = _MeanLoss(self.work, self.twin, self.rows)
        if self.setting.attribute:
            setattr(model, *self.setting.attribute)
        optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.0)
        optimizer.register_step_post_hook(lambda *_: gradients.append(gradient_of(self.twin)))
        numbers = [{"number": number} for number in self._order(framework)]
        driver = importlib.import_module(f"accum_bench.frameworks.with_{framework}")
        run = Run(model, optimizer, numbers, self.setting.rows, self.setting.k)
        if self.setting.uses_make_exact:
            run = replace(run, before_training=make_exact)
        driver.train(run, **options)
        if len(gradients) != 1:
            raise RuntimeError(f"it took {len(gradients)} steps on one window")
        return gradients[0]

    def _order(self, framework: str) -> list[int]:
        """So that each rank gets neighbouring rows. Dealt out in turn, counts could even out."""
        dealt = 1 if framework == "lightning" else self.setting.rows  # at a time
        return (
            torch.arange(len(self.rows)).view(RANKS, -1, dealt).transpose(0, 1).flatten().tolist()
        )

    def _cause(self, observed: Gradient) -> str:
        """Empty if the loss has several terms, or the weighting has no name."""
        if len(self.counts[0]) > 1:
            return ""
        columns, size = [], self.setting.rows
        for number in range(RANKS * self.setting.k):
            own = slice(number * size, (number + 1) * size)
            count = sum(each for (each,) in self.counts[own])
            gradient = count * sketch(self._gradient(self.rows[own])).nan_to_num()
            rank, position = divmod(number, self.setting.k)
            columns.append(Column(rank, position, "loss", count, size, torch.nan, gradient))
        finding = name_weighting(Sample(columns, sketch(observed), 1e-8), lambda: None)
        if finding is None or finding.cause == "unexplained":
            return ""
        if finding.cause == "not_divided" and self.setting.k == 1:  # which then changes nothing
            return "Each rank's loss was divided by its own count, and those means were averaged."
        return finding.explanation
