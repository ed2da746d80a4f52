"""Tasks that compare a configuration's gradient with the oracle's."""

import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from accum_bench.measure.collectives import CollectiveCounter
from accum_bench.measure.flops import is_dense, matmul_rate, useful_flops
from accum_bench.results.schema import (
    Configuration,
    LogicCheck,
    MatrixRate,
    Notice,
    OracleNote,
    Record,
    RoundingCheck,
)
from accum_bench.run.job import Task
from accum_bench.run.worker.baseline import on_the_same_micro_batches
from accum_bench.run.worker.context import Context
from accum_bench.workloads.runtime.base import Work
from accum_bench.workloads.runtime.text import TextWork
from accum_impls.bench_api import (
    UNIT_ROUNDOFF,
    Distance,
    Gradient,
    Precision,
    Widening,
    coarsest,
    compare,
    distance,
    gradient_left_by,
    in_parts,
    is_usable,
    judge_logic,
    oracle_of,
    recomputing,
    tolerance_used,
    worst_error,
)

_same = partial(math.isclose, rel_tol=1e-11)


def compute_oracle(context: Context, task: Task) -> list[Record]:
    configuration, rows, twin = context.configuration(task), context.rows(task), context.twin
    mean_loss = context.work.mean_loss(rows, context.device, "fp64")
    oracle = oracle_of(twin, _shares(context, task, "fp64"))
    with context.work.checking("fp64"), torch.no_grad():
        split, whole = context.work.split_and_whole(rows, twin, context.device)
        few = context.work.mean_loss(context.work.few_rows(), context.device, "fp64")
        is_repeatable = _same(few(twin).item(), few(twin).item())
        if whole is not None and not _same(whole, oracle.loss):
            is_repeatable &= _same(mean_loss(twin).item(), oracle.loss)
    if not all(each.isfinite().all() for each in oracle.gradient.values()):
        raise FloatingPointError("the full batch's own gradient is not finite")
    if not any(each.any() for each in oracle.gradient.values()):  # anything would equal it
        raise ValueError("the full batch's gradient is zero: does the loss use the model it gets?")
    # Renamed into place: a launch that dies here must not leave half an oracle.
    unfinished = _oracle_path(context, task).with_suffix(".part")
    torch.save({name: each.cpu() for name, each in oracle.gradient.items()}, unfinished)
    unfinished.rename(_oracle_path(context, task))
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


def compute_baseline(context: Context, task: Task) -> list[Record]:
    context.drop_twin()
    if (oracle := _load_oracle(context, task)) is not None:
        precision = context.configuration(task).precision
        lean = recomputing(context.model) if context.recomputes else nullcontext()
        with lean, context.work.checking(precision):
            plain = in_parts(context.model, _shares(context, task, precision), precision)
        _baseline_path(context, task).write_text(
            json.dumps(asdict(distance(plain.gradient, oracle)))
        )
    return _matrix_rate(context, context.configuration(task))


def _shares(context: Context, task: Task, precision: Precision) -> list[Callable[..., Tensor]]:
    return shares_of(context.work, context.rows(task), context.device, precision)


def shares_of(
    work: Work, rows: list[Any], device: torch.device, precision: Precision
) -> list[Callable[..., Tensor]]:
    """Losses that add up to the full batch's."""
    given = rows, device, precision
    return work.shares(*given) if isinstance(work, TextWork) else [work.mean_loss(*given)]


def _matrix_rate(context: Context, own: Configuration) -> list[Record]:
    work, steps = context.work, context.job.steps
    is_timed = any(
        each.timed and (each.workload, each.precision) == (own.workload, own.precision)
        for each in context.job.configurations
    )
    # A CPU emulates fp16, and a mixture of experts does not use all its matrices.
    if not (is_timed and isinstance(work, TextWork) and is_dense(context.model)):
        return []
    if (own.device, own.precision) == ("cpu", "fp16"):
        return []
    rate = MatrixRate(
        **own.model_dump(include={"workload", "device", "precision", "batch"}),
        useful_flops=useful_flops(context.model, work.rows(steps * own.batch, 0)) / steps,
        matmul_flops_per_s=matmul_rate(context.device, own.precision, seconds=0.1),
    )
    return [rate]


def check_logic(context: Context, task: Task) -> list[Record]:
    if (oracle := _load_oracle(context, task)) is None:
        return []
    widening = Widening()
    check, own = _logic_of(context, task, oracle, widening)
    narrower = context.gather(widening.narrower_than(context.model.parameters()))[0]
    if narrower and _passes(check):  # a user's strategy may round more than the weights do
        rounded, _ = _logic_of(context, task, oracle, Widening(narrower))
        is_wrong = judge_logic(rounded.error, rounded.worst_error).verdict == "fail"
        check = rounded if is_wrong else check
    if _passes(check):
        context.exact[task.configuration] = own
    return [check]


def _logic_of(
    context: Context, task: Task, oracle: Gradient, widening: Widening
) -> tuple[LogicCheck, Distance]:
    configured = replace(context.configured(task), widening=widening)
    model, loaded = context.wrapped_twin, context.load(task)

    def step(scaler: GradScaler | None) -> None:
        with configured.checking("fp64"):
            configured.accumulate(model, loaded, "fp64", scaler)

    comparisons = context.gather(
        own := compare(gradient_left_by(step, context.twin, "fp64"), oracle)
    )
    check = LogicCheck(
        configuration=task.configuration,
        error=max(each.error for each in comparisons),
        worst_error=max(map(worst_error, comparisons)),
    )
    return check, own.distance


def _passes(check: LogicCheck) -> bool:
    return judge_logic(check.error, check.worst_error).verdict == "pass"


def check_rounding(context: Context, task: Task) -> list[Record]:
    """One window in the real precision. Its collectives are counted on the way."""
    context.drop_twin()
    configured, loaded = context.configured(task), context.load(task)
    precision = context.configuration(task).precision
    counters, dtypes = [], {torch.float32}

    def step(scaler: GradScaler | None) -> None:
        counters.append(CollectiveCounter())
        with configured.checking(precision) as computed_in, counters[-1]:
            configured.accumulate(context.wrapped, loaded, precision, scaler)
        dtypes.update(computed_in)

    gradient = gradient_left_by(step, context.model, precision, scaled=configured.takes_scaler)
    error = baseline_error = used = second = None
    if (oracle := _load_oracle(context, task)) is not None:
        observed = distance(gradient, oracle)
        error = max(context.gather(observed.relative))
        if context.has_file(_baseline_path(context, task)):
            baseline = Distance(**json.loads(_baseline_path(context, task).read_text()))
            baseline_error = baseline.relative
            known = context.exact.get(task.configuration)
            used = max(context.gather(tolerance_used(observed, baseline, precision, known)))
            # Mixed precision of a strategy's own has no baseline here.
            is_as_asked = (
                UNIT_ROUNDOFF[context.gather(coarsest(dtypes))[0]] <= UNIT_ROUNDOFF[precision]
            )
            if used > 1 and is_as_asked and task.configuration in context.exact:
                del gradient
                second = on_the_same_micro_batches(context, task, oracle)
            if second is not None and is_usable(second.relative):
                again = tolerance_used(observed, second, precision, known)
                used = min(used, max(context.gather(again)))
    return [
        RoundingCheck(
            configuration=task.configuration,
            error=error,
            baseline_error=baseline_error,
            tolerance_used=used,
            has_second_baseline=second is not None,
            collectives=max(context.gather(counters[-1].calls)),
            collective_bytes=max(context.gather(counters[-1].bytes)),
            pieces_by_rank=context.gather(
                [context.work.piece(each) for each in configured.as_run(context.wrapped, loaded)]
            ),
        )
    ]


def _oracle_path(context: Context, task: Task) -> Path:
    return context.job.oracle_folder / f"oracle-{context.configuration(task).batch}.pt"


def _baseline_path(context: Context, task: Task) -> Path:
    return _oracle_path(context, task).with_suffix(f".{context.configuration(task).precision}.json")


def _load_oracle(context: Context, task: Task) -> Gradient | None:
    path = _oracle_path(context, task)
    return torch.load(path, mmap=True, weights_only=True) if context.has_file(path) else None
