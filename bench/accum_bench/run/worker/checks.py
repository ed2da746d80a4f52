"""Tasks that compare a configuration's gradient with the oracle's."""

import json
import math
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch.amp import GradScaler

from accum_bench.measure.collectives import CollectiveCounter
from accum_bench.results.schema import LogicCheck, Notice, OracleNote, Record, RoundingCheck
from accum_bench.run.job import Task
from accum_bench.run.worker.baseline import on_the_same_micro_batches
from accum_bench.run.worker.context import Rig
from accum_impls.verify import _policy
from accum_impls.verify._comparison import Distance, compare, distance
from accum_impls.verify._model.float64 import Widening, recomputing
from accum_impls.verify._oracle import full_batch, oracle_of
from accum_impls.verify._precision import UNIT_ROUNDOFF, Gradient, coarsest, gradient_left_by

_same = partial(math.isclose, rel_tol=1e-11)


def compute_oracle(rig: Rig, task: Task) -> list[Record]:
    configuration, rows, twin = rig.configuration(task), rig.rows(task), rig.twin
    mean_loss = rig.work.mean_loss(rows, rig.device, "fp64")
    oracle = oracle_of(twin, [mean_loss])
    with rig.work.checking("fp64"), torch.no_grad():
        split, whole = rig.work.split_and_whole(rows, twin, rig.device)
        few = rig.work.mean_loss(rig.work.few_rows(), rig.device, "fp64")
        is_repeatable = _same(few(twin).item(), few(twin).item())
        if whole is not None and not _same(whole, oracle.loss):
            is_repeatable &= _same(mean_loss(twin).item(), oracle.loss)
    if not all(each.isfinite().all() for each in oracle.gradient.values()):
        raise FloatingPointError("the full batch's own gradient is not finite")
    if not any(each.any() for each in oracle.gradient.values()):  # anything would equal it
        raise ValueError("the full batch's gradient is zero: does the loss use the model it gets?")
    # Renamed into place: a launch that dies here must not leave half an oracle.
    unfinished = _oracle_path(rig, task).with_suffix(".part")
    torch.save({name: each.cpu() for name, each in oracle.gradient.items()}, unfinished)
    unfinished.rename(_oracle_path(rig, task))
    whole = oracle.loss if whole is None else whole
    note = OracleNote(
        workload=configuration.workload,
        device=configuration.device,
        batch=configuration.batch,
        window=task.window,
        loss=oracle.loss,
        repeatable=is_repeatable,
        adds_over_rows=_same(split, whole),
    )
    if not is_repeatable or math.isclose(whole, oracle.loss, rel_tol=1e-6):
        return [note]
    message = (
        f"On the whole batch the objective gives {whole:.6g}, and the reference {oracle.loss:.6g}. "
        "Check the count: no strategy can be right until they agree."
    )
    return [note, Notice(workload=configuration.workload, message=message)]


def compute_baseline(rig: Rig, task: Task) -> list[Record]:
    rig.drop_twin()
    if (oracle := _load_oracle(rig, task)) is not None:
        precision = rig.configuration(task).precision
        mean_loss = rig.work.mean_loss(rig.rows(task), rig.device, precision)
        lean = recomputing(rig.model) if rig.recomputes else nullcontext()
        with lean, rig.work.checking(precision):
            plain = full_batch(rig.model, mean_loss, precision)
        _baseline_path(rig, task).write_text(json.dumps(asdict(distance(plain.gradient, oracle))))
    return []


def check_logic(rig: Rig, task: Task) -> list[Record]:
    if (oracle := _load_oracle(rig, task)) is None:
        return []
    widening = Widening()
    check, own = _logic_of(rig, task, oracle, widening)
    narrower = rig.gather(widening.narrower_than(rig.model.parameters()))[0]
    if narrower and _passes(check):  # a user's strategy may round more than the weights do
        rounded, _ = _logic_of(rig, task, oracle, Widening(narrower))
        is_wrong = _policy.judge_logic(rounded.error, rounded.worst_error).verdict == "fail"
        check = rounded if is_wrong else check
    if _passes(check):
        rig.exact[task.configuration] = own
    return [check]


def _logic_of(
    rig: Rig, task: Task, oracle: Gradient, widening: Widening
) -> tuple[LogicCheck, Distance]:
    entrant = replace(rig.entrant(task), widening=widening)
    model, loaded = rig.wrapped_twin, rig.load(task)

    def step(scaler: GradScaler | None) -> None:
        with entrant.checking("fp64"):
            entrant.accumulate(model, loaded, "fp64", scaler)

    comparisons = rig.gather(own := compare(gradient_left_by(step, rig.twin, "fp64"), oracle))
    check = LogicCheck(
        configuration=task.configuration,
        error=max(each.error for each in comparisons),
        worst_error=max(map(_policy.worst_error, comparisons)),
    )
    return check, own.distance


def _passes(check: LogicCheck) -> bool:
    return _policy.judge_logic(check.error, check.worst_error).verdict == "pass"


def check_rounding(rig: Rig, task: Task) -> list[Record]:
    """One window in the real precision. Its collectives are counted on the way."""
    rig.drop_twin()
    entrant, loaded = rig.entrant(task), rig.load(task)
    precision = rig.configuration(task).precision
    counters, dtypes = [], {torch.float32}

    def step(scaler: GradScaler | None) -> None:
        counters.append(CollectiveCounter())
        with entrant.checking(precision) as computed_in, counters[-1]:
            entrant.accumulate(rig.wrapped, loaded, precision, scaler)
        dtypes.update(computed_in)

    gradient = gradient_left_by(step, rig.model, precision, scaled=entrant.takes_scaler)
    error = baseline_error = used = second = None
    if (oracle := _load_oracle(rig, task)) is not None:
        observed = distance(gradient, oracle)
        error = max(rig.gather(observed.relative))
        if rig.has_file(_baseline_path(rig, task)):
            baseline = Distance(**json.loads(_baseline_path(rig, task).read_text()))
            baseline_error = baseline.relative
            known = rig.exact.get(task.configuration)
            used = max(rig.gather(_policy.tolerance_used(observed, baseline, precision, known)))
            # Mixed precision of a strategy's own has no baseline here.
            is_as_asked = UNIT_ROUNDOFF[rig.gather(coarsest(dtypes))[0]] <= UNIT_ROUNDOFF[precision]
            if used > 1 and is_as_asked and task.configuration in rig.exact:
                del gradient
                second = on_the_same_micro_batches(rig, task, oracle)
            if second is not None and _policy.is_usable(second.relative):
                again = _policy.tolerance_used(observed, second, precision, known)
                used = min(used, max(rig.gather(again)))
    return [
        RoundingCheck(
            configuration=task.configuration,
            error=error,
            baseline_error=baseline_error,
            tolerance_used=used,
            has_second_baseline=second is not None,
            collectives=max(rig.gather(counters[-1].calls)),
            collective_bytes=max(rig.gather(counters[-1].bytes)),
            pieces_by_rank=rig.gather([rig.work.piece(each) for each in entrant.split(loaded)]),
        )
    ]


def _oracle_path(rig: Rig, task: Task) -> Path:
    return rig.job.oracle_folder / f"oracle-{rig.configuration(task).batch}.pt"


def _baseline_path(rig: Rig, task: Task) -> Path:
    return _oracle_path(rig, task).with_suffix(f".{rig.configuration(task).precision}.json")


def _load_oracle(rig: Rig, task: Task) -> Gradient | None:
    path = _oracle_path(rig, task)
    return torch.load(path, mmap=True, weights_only=True) if rig.has_file(path) else None
