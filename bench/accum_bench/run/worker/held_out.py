"""A model's loss on the rows that no training sees."""

from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch import nn

from accum_bench.catalogue import FULL_BATCH
from accum_bench.data.rows import Row
from accum_bench.results.schema import Training
from accum_bench.workloads.runtime.base import Work, placed
from accum_bench.workloads.runtime.text import TextWork
from accum_impls.bench_api import counts_in, reseed, sums_in

_POSITIONS_AT_ONCE = 1024


def held_out_loss(work: Work, plan: Training, model: nn.Module, device: torch.device) -> float:
    """In fp32. Each term is its sum over all those rows ÷ its count, and no mean of means."""
    windows = []
    for window, places in groupby(plan.held_out, lambda place: place // plan.batch):
        rows = work.rows(plan.batch, window)
        windows.append([rows[place % plan.batch] for place in places])
    modes = {module: module.training for module in model.modules()}

    def evaluate() -> float:
        reseed(0, device)
        with torch.no_grad(), work.checking("fp32"):
            if isinstance(work, TextWork):
                return _of_text(work, [row for rows in windows for row in rows], model, device)
            return _of_terms(work, windows, model, device)

    try:
        model.eval()
        return evaluate()
    except Exception:  # some models give a loss only in training mode, as detectors do
        _restore(modes)
        return evaluate()
    finally:
        _restore(modes)


def _restore(modes: dict[nn.Module, bool]) -> None:
    for module, was_training in modes.items():  # train() would switch dropout on
        module.training = was_training


def _of_text(work: TextWork, rows: list[Row], model: nn.Module, device: torch.device) -> float:
    """Rows of like length go together, which saves the padding."""
    parts: list[list[Row]] = [[]]
    for row in sorted(rows, key=lambda each: len(each.ids)):
        if parts[-1] and (len(parts[-1]) + 1) * len(row.ids) > _POSITIONS_AT_ONCE:
            parts.append([])
        parts[-1].append(row)
    summed = sum(
        work.mean_loss(part, device, "fp32")(model).item() * sum(row.targets for row in part)
        for part in parts
    )
    return summed / sum(row.targets for row in rows)


def _of_terms(
    work: Work, windows: list[list[Any]], model: nn.Module, device: torch.device
) -> float:
    objective = work.objective(FULL_BATCH, 1, "fp32")
    sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
    for batch in map(work.collate, windows):
        for name, count in counts_in(objective.count(batch)).items():
            counts[name] += count
        for name, summed in sums_in(objective.loss(model, placed(batch, device, "fp32"))).items():
            sums[name] += summed.item()
    return sum(summed / counts[name] for name, summed in sums.items() if counts[name])
