"""Tasks that compare a configuration's gradient with the oracle's."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from accum_bench.data.rows import Row
from accum_bench.job import Task
from accum_bench.measure.collectives import CollectiveCounter
from accum_bench.schema import LogicCheck, OracleNote, Piece, Record, RoundingCheck
from accum_bench.worker.entrants import Batch, collate
from accum_bench.worker.rig import Rig
from accum_impls.objective import IGNORE_INDEX
from accum_impls.verify.float64 import recomputing
from accum_impls.verify.oracle import full_batch
from accum_impls.verify.precision import Gradient, gradient_left_by
from accum_impls.verify.tolerance import Distance, distance, tolerance_used

_SAME_IN_FLOAT64 = 1e-11


def own_mean_loss(rows: list[Row], device: torch.device) -> Callable[[nn.Module], Tensor]:
    """The model's own loss on these rows, so that the oracle shares nothing with causal_lm()."""
    batch = {name: value.to(device) for name, value in collate(rows).items()}
    return lambda model: model(**batch)["loss"]


def compute_oracle(rig: Rig, task: Task) -> list[Record]:
    configuration, rows = rig.configuration(task), rig.rows(task)
    oracle = full_batch(rig.twin, own_mean_loss(rows, rig.device), "fp64")
    if not all(each.isfinite().all() for each in oracle.gradient.values()):
        raise FloatingPointError("the full batch's own gradient is not finite")
    with torch.no_grad():
        by_row = [own_mean_loss([row], rig.device)(rig.twin).item() for row in (*rows, rows[0])]
    again = by_row.pop()
    summed = sum(loss * row.targets for loss, row in zip(by_row, rows, strict=True))
    same = partial(math.isclose, rel_tol=_SAME_IN_FLOAT64)
    # Renamed into place: a launch that dies here must not leave half an oracle.
    unfinished = _oracle_path(rig, task).with_suffix(".part")
    torch.save({name: each.cpu() for name, each in oracle.gradient.items()}, unfinished)
    unfinished.rename(_oracle_path(rig, task))
    return [
        OracleNote(
            workload=configuration.workload,
            device=configuration.device,
            batch=configuration.batch,
            window=task.window,
            loss=oracle.loss,
            repeatable=same(again, by_row[0]),
            adds_over_rows=same(summed / sum(row.targets for row in rows), oracle.loss),
        )
    ]


def compute_baseline(rig: Rig, task: Task) -> list[Record]:
    rig.drop_twin()
    if (oracle := _load_oracle(rig, task)) is not None:
        mean_loss = own_mean_loss(rig.rows(task), rig.device)
        with recomputing(rig.model):
            plain = full_batch(rig.model, mean_loss, rig.configuration(task).precision)
        _baseline_path(rig, task).write_text(json.dumps(asdict(distance(plain.gradient, oracle))))
    return []


def check_logic(rig: Rig, task: Task) -> list[Record]:
    if (oracle := _load_oracle(rig, task)) is None:
        return []
    step = partial(rig.entrant(task).accumulate, rig.wrapped_twin, rig.load(task), "fp64")
    error = distance(gradient_left_by(step, rig.twin, "fp64"), oracle).relative
    return [LogicCheck(configuration=task.configuration, error=max(rig.gather(error)))]


def check_rounding(rig: Rig, task: Task) -> list[Record]:
    """One window in the real precision. Its collectives are counted on the way."""
    rig.drop_twin()
    entrant, loaded, precision = (
        rig.entrant(task),
        rig.load(task),
        rig.configuration(task).precision,
    )
    counters = []

    def step(scaler: GradScaler | None) -> None:
        counters.append(CollectiveCounter())
        with counters[-1]:
            entrant.accumulate(rig.wrapped, loaded, precision, scaler)

    gradient = gradient_left_by(step, rig.model, precision)
    error = baseline_error = used = None
    if (oracle := _load_oracle(rig, task)) is not None:
        observed = distance(gradient, oracle)
        error = max(rig.gather(observed.relative))
        if _baseline_path(rig, task).exists():
            baseline = Distance(**json.loads(_baseline_path(rig, task).read_text()))
            baseline_error = baseline.relative
            used = max(rig.gather(tolerance_used(observed, baseline, precision)))
    return [
        RoundingCheck(
            configuration=task.configuration,
            error=error,
            baseline_error=baseline_error,
            tolerance_used=used,
            collectives=max(rig.gather(counters[-1].calls)),
            collective_bytes=max(rig.gather(counters[-1].bytes)),
            pieces_by_rank=rig.gather([_piece(batch) for batch in entrant.split(loaded)]),
        )
    ]


def _piece(batch: Batch) -> Piece:
    return Piece(
        width=batch["input_ids"].shape[1],
        tokens=int(batch["attention_mask"].sum()),
        targets_by_row=(batch["labels"] != IGNORE_INDEX).sum(dim=1).tolist(),
    )


def _oracle_path(rig: Rig, task: Task) -> Path:
    return rig.job.oracle_folder / f"oracle-{rig.configuration(task).batch}.pt"


def _baseline_path(rig: Rig, task: Task) -> Path:
    return _oracle_path(rig, task).with_suffix(f".{rig.configuration(task).precision}.json")


def _load_oracle(rig: Rig, task: Task) -> Gradient | None:
    path = _oracle_path(rig, task)
    return torch.load(path, mmap=True, weights_only=True) if path.exists() else None
