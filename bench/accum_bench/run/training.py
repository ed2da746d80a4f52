"""What --train needs before the first launch: more rows, some of them held out, and a rate."""

import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from accum_bench.catalogue import FULL_BATCH
from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.report.phrases import plural
from accum_bench.results.schema import Configuration, Training, Workload
from accum_bench.run.job import for_training
from accum_bench.suites.suite import Suite, Train
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.provenance import of_batches
from accum_bench.workloads.recipe import Recipe
from accum_bench.workloads.runtime.base import Work
from accum_bench.workloads.runtime.kinds import work_of
from accum_bench.workloads.snapshot import attention_mask_of
from accum_impls.bench_api import map_tensors

# For random weights, and for pretrained ones.
_RATES = {"adamw": (1e-3, 5e-5), "sgd": (0.1, 1e-3)}
_LEAST_WINDOWS = 16  # so that seeds differ in a very short training too


def prepare_training(
    suite: Suite, workloads: list[Workload], configurations: list[Configuration], folder: Path
) -> tuple[list[Training], dict[str, Recipe]]:
    """The rows are a recipe of their own, so the timed rows are the same with and without it."""
    if (train := suite.train) is None:
        return [], {}
    if suite.joined_length and not suite.data:
        raise InputError("--train cannot hold rows out of joined_length's text. Pass --data.")
    windows = _held_out_windows(train, min(suite.sweep.batch)) + _windows_to_draw_from(train)
    (folder := folder / "training").mkdir()
    longer = suite.model_copy(update={"steps": windows, "also_verify": []})
    plans, recipes = [], {}
    for workload, more in zip(
        workloads, prepare_workloads(longer, folder, lambda _: None), strict=True
    ):
        recipes[for_training(workload.name)], work = more.recipe, work_of(more.recipe)
        for batch in suite.sweep.batch:
            chosen = [
                index
                for index, each in enumerate(configurations)
                if (each.workload, each.batch) == (workload.name, batch) and _trains(train, each)
            ]
            if not chosen:
                raise InputError(
                    f"The suite's [train] leaves nothing to train for {workload.name}."
                )
            plans.append(_plan(train, workload, work, more.workload.rows_used, batch, chosen))
    return plans, recipes


def _trains(train: Train, each: Configuration) -> bool:
    keys = ["ranks", *(() if each.strategy == FULL_BATCH else ("strategy", "micro_batch"))]
    named = {key: values for key in keys if (values := getattr(train, key))}
    return each.timed and all(getattr(each, key) in values for key, values in named.items())


def _held_out_windows(train: Train, batch: int) -> int:
    return math.ceil(train.held_out / batch)


def _windows_to_draw_from(train: Train) -> int:
    return max(2 * train.steps, _LEAST_WINDOWS)


def _plan(
    train: Train, workload: Workload, work: Work, rows: int, batch: int, chosen: list[int]
) -> Training:
    if (distinct := rows // batch) < 2:
        raise InputError(
            f"--train needs {2 * batch} rows, a batch to train on and one to hold out, and "
            f"{workload.data} gives {plural(rows, 'usable row')}. Give it more, or lower --batch."
        )
    wanted = _windows_to_draw_from(train)
    # Where rows are scarce, training keeps three quarters of them.
    first = min(_held_out_windows(train, batch), max(1, distinct // 4, distinct - wanted))
    windows = min(wanted, distinct - first)

    def contents(start: int, end: int) -> list[Hashable]:
        return [_content(work, row) for each in range(start, end) for row in work.rows(batch, each)]

    trained_on = set(contents(first, first + windows))
    held_out = [place for place, each in enumerate(contents(0, first)) if each not in trained_on]
    if not held_out:
        raise InputError(
            f"--train cannot hold rows out: {workload.data} repeats its rows, so each would also "
            "be trained on. Give it more rows that differ."
        )
    return Training(
        **train.model_dump(include={"steps", "seeds", "optimizer"}),
        workload=workload.name,
        batch=batch,
        learning_rate=train.learning_rate or _RATES[train.optimizer][workload.pretrained],
        clip=train.clip or None,
        first_window=first,
        windows=windows,
        held_out=held_out[: train.held_out],
        configurations=chosen,
    )


def _content(work: Work, row: Any) -> Hashable:
    """The same for a row's copies, however far each was padded."""
    if isinstance(row, Row):
        return tuple(row.ids)
    batch = work.collate([row])
    if (mask := attention_mask_of(batch)) is not None:
        real = mask.bool()
        batch = map_tensors(lambda each: each[real] if each.shape == real.shape else each, batch)
    return of_batches(batch)
