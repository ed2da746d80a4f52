"""One row for each configuration: its status, verdict and figures."""

import math
from collections import defaultdict
from statistics import mean
from typing import Any

import pandas as pd

from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, entry_of, is_users_own
from accum_bench.errors import ExitStatus
from accum_bench.report.phrases import MIB, place
from accum_bench.results.schema import (
    JUDGING_STAGES,
    TRAINING_STAGES,
    Configuration,
    Failure,
    LogicCheck,
    MatrixRate,
    Memory,
    OracleNote,
    RoundingCheck,
    Timing,
    Trained,
    Workload,
)
from accum_bench.results.statistics import estimate
from accum_bench.results.store import Results
from accum_bench.run.report.training import TRAINING_COLUMNS, training_figures
from accum_impls.bench_api import judge_logic, judge_rounding

# Configurations that agree on these did the same work, and can be compared.
SCENARIO = ["workload", "device", "precision", "batch"]

_COUNTS = ["k", "collectives", "collective_bytes", "threads", "launches"]
_EXTRAS = ["timed", "sync_each", "place", "seconds", "yardsticks", "is_packed", "useful_share"]
_EXTRAS += ["needed_mib"]
CSV_COLUMNS = [
    *SCENARIO,
    *["ranks", "parallel", "strategy", "micro_batch", "k", "status", "verdict", "in_domain"],
    *["grad_error", "float64_error", "tolerance_used", "step_ms", "step_ms_low", "step_ms_high"],
    *["tokens_per_s", "tokens_per_s_low", "tokens_per_s_high", "peak_mib", "reserved_mib"],
    *["collectives", "collective_bytes", "padded_per_real", "threads", "launches", "note"],
    *["sync", "unit", *TRAINING_COLUMNS],
]


def summarize(results: Results) -> pd.DataFrame:
    """Beyond the CSV's columns, `place` is the ranks in words and `seconds` each launch's step."""
    own: dict[int, dict[type, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for record in results.records:
        if hasattr(record, "configuration"):
            own[record.configuration][type(record)].append(record)
    oracles = {(each.workload, each.device, each.batch): each for each in results.of(OracleNote)}
    rows = [
        _row(each, own[index], oracles.get((each.workload, each.device, each.batch)), results)
        for index, each in enumerate(results.header.configurations)
    ]
    for index, row in enumerate(rows):
        row |= training_figures(results, index, own[index][Trained], row["verdict"])
        for failure in (each for each in own[index][Failure] if each.stage == "training"):
            row["training"] = failure.status
            row["note"] = f"{failure.status} in training: {failure.message}"
    for failure in (each for each in results.of(Failure) if each.stage == "reference"):
        scenario = [rows[failure.configuration][name] for name in SCENARIO]
        for row in rows:
            is_affected = row.get("training") in ("no reference", "unfinished")
            if is_affected and [row[name] for name in SCENARIO] == scenario:
                row["training"] = failure.status
    frame = pd.DataFrame(rows, columns=[*CSV_COLUMNS, *_EXTRAS])
    return frame.astype(dict.fromkeys(_COUNTS, "Int64") | {"in_domain": "boolean"})


def scenarios_of(summary: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows behind each answer: those that were to be timed, or all if none was."""
    rows = summary[summary.timed] if summary.timed.any() else summary
    return [own for _, own in rows.groupby(SCENARIO, sort=False)]


def outcome(summary: pd.DataFrame) -> tuple[ExitStatus, str]:
    """A wrong gradient outside a strategy's domain is a result, and so is running out of memory."""
    finished = summary.status.isin(["ok", "verified", "unjudged"])
    problems = [
        (
            (summary.verdict == "fail") & summary.in_domain.fillna(False),
            ExitStatus.CHECK_FAILED,
            "gave a wrong gradient inside the strategy's stated domain",
        ),
        (
            summary.status.isin(["crash", "timeout"]) | (not finished.any()),
            ExitStatus.LAUNCH_FAILED,
            "did not finish",
        ),
        (
            summary.training.isin(["crash", "timeout"]),
            ExitStatus.LAUNCH_FAILED,
            "did not finish their training",
        ),
        (
            finished & (summary.verdict == "inconclusive"),
            ExitStatus.INCONCLUSIVE,
            "could not be judged",
        ),
    ]
    for rows, status, what in problems:
        if rows.any():
            return status, f"{rows.sum()} of {len(rows)} configurations {what}; see the table."
    return ExitStatus.DONE, ""


def _row(
    configuration: Configuration,
    records: dict[type, list[Any]],
    oracle: OracleNote | None,
    results: Results,
) -> dict[str, Any]:
    logic, rounding, memory = (
        next(iter(records[kind]), None) for kind in (LogicCheck, RoundingCheck, Memory)
    )
    failures = [e for e in records[Failure] if e.stage not in ("skew", "link", *TRAINING_STAGES)]
    fatal = next((each for each in failures if each.stage not in JUDGING_STAGES), None)
    workload = next(e for e in results.header.workloads if e.name == configuration.workload)
    row = configuration.model_dump() | {"unit": workload.unit, "sync": _sync(configuration)}
    row["place"] = place(configuration.ranks, configuration.parallel, results.header.nodes)
    row["verdict"], reason = _verdict(oracle, logic, rounding)
    if failures and (fatal or row["verdict"] == "inconclusive"):
        cause = fatal or failures[0]
        reason = f"{cause.status} in {cause.stage.replace('_', '-')}: {cause.message}"
    elif oracle and row["verdict"] == "fail" and not oracle.adds_over_rows:
        reason = "this model's loss does not add up over rows"
    elif row["verdict"] == "fail" and _splits_the_loss(configuration, workload):
        reason = "this loss needs the whole batch"
    elif row["verdict"] == "fail" and is_users_own(configuration.strategy):
        reason = reason or "accum-bench verify names the cause"
    row["note"] = reason
    if logic:
        row["float64_error"] = logic.error
    if rounding:
        row |= _checked_window(configuration, workload, rounding, oracle)
    if not fatal:  # the steps that survived would flatter a configuration that later broke
        row |= _speed(records[Timing], results.header.steps) | _memory(memory)
    for rate in results.of(MatrixRate) if "step_ms" in row else ():
        if all(getattr(rate, name) == row[name] for name in SCENARIO):
            # A node's ranks share its CPU.
            devices = configuration.ranks if rate.device == "cuda" else results.header.nodes
            best = min(devices, configuration.ranks) * rate.matmul_flops_per_s
            row["useful_share"] = 1000 * rate.useful_flops / float(row["step_ms"]) / best
    is_random = oracle is not None and not oracle.repeatable
    has_no_verdict = is_random or any(each.rules_out_a_verdict for each in failures)
    if fatal:
        row["status"] = fatal.status
    elif has_no_verdict and rounding and configuration.timed and not records[Timing]:
        row["status"] = "unjudged"
    elif configuration.timed:
        row["status"] = "ok" if row["launches"] and memory else "unfinished"
    else:
        row["status"] = "verified" if rounding else "unfinished"
    return row


def _sync(configuration: Configuration) -> str:
    if configuration.ranks == 1 or is_users_own(configuration.strategy):
        return ""
    return "each" if configuration.sync_each or configuration.strategy == "naive" else "last"


def _splits_the_loss(configuration: Configuration, workload: Workload) -> bool:
    name = configuration.strategy
    sees_all = name in (GRAD_CACHED, FULL_BATCH) or is_users_own(name)
    return workload.loss == "whole_batch" and not sees_all


def _verdict(
    oracle: OracleNote | None, logic: LogicCheck | None, rounding: RoundingCheck | None
) -> tuple[str, str]:
    if oracle is None or logic is None:
        return "inconclusive", "not checked in float64"
    if not oracle.repeatable:
        return "inconclusive", "the model is random even with its dropout off"
    judgement = judge_logic(logic.error, logic.worst_error, adds_up=oracle.adds_over_rows)
    if judgement.verdict != "pass":
        return judgement
    if rounding is None:
        return judge_rounding(None, None)
    return judge_rounding(
        rounding.tolerance_used,
        rounding.baseline_error,
        has_second_baseline=rounding.has_second_baseline,
    )


def _checked_window(
    configuration: Configuration,
    workload: Workload,
    check: RoundingCheck,
    oracle: OracleNote | None,
) -> dict[str, Any]:
    layout = check.pieces_by_rank
    pieces = [piece for rank in layout for piece in rank]
    padded = sum(piece.positions for piece in pieces)
    real = sum(piece.tokens for piece in pieces)
    adds_up = (oracle is None or oracle.adds_over_rows) and not _splits_the_loss(
        configuration, workload
    )
    return {
        "k": max(map(len, layout)),
        "is_packed": any(piece.is_packed for piece in pieces),
        "in_domain": (adds_up or len(pieces) == 1)
        and entry_of(configuration.strategy).covers(layout),
        "grad_error": math.nan if check.error is None else check.error,
        "tolerance_used": math.nan if check.tolerance_used is None else check.tolerance_used,
        "collectives": check.collectives,
        "collective_bytes": check.collective_bytes,
        "padded_per_real": padded / real if workload.unit == "tokens" and real else math.nan,
    }


def _speed(timings: list[Timing], steps: int) -> dict[str, Any]:
    launches: dict[int, list[Timing]] = defaultdict(list)
    for timing in timings:
        launches[timing.repeat].append(timing)
    # Windows differ in size, so only a launch that saw them all is comparable.
    complete = {repeat: each for repeat, each in launches.items() if len(each) == steps}
    if not complete:
        return {"launches": 0}
    seconds = {
        repeat: mean(max(timing.seconds_by_rank) for timing in each)
        for repeat, each in complete.items()
    }
    tokens = mean(timing.tokens for each in complete.values() for timing in each)
    step = estimate(list(seconds.values()))
    return {
        "seconds": seconds,
        "yardsticks": {
            repeat: [each.yardstick_seconds for each in own if each.yardstick_seconds]
            for repeat, own in complete.items()
        },
        "launches": len(seconds),
        "threads": timings[0].threads,
        "step_ms": 1000 * step.value,
        "step_ms_low": 1000 * step.low,
        "step_ms_high": 1000 * step.high,
        "tokens_per_s": tokens / step.value,
        "tokens_per_s_low": tokens / step.high,
        "tokens_per_s_high": tokens / step.low,
    }


def _memory(memory: Memory | None) -> dict[str, float]:
    if memory is None:
        return {}
    reserved = max(memory.reserved_by_rank) / MIB if memory.reserved_by_rank else math.nan
    peak = max(memory.allocated_by_rank) / MIB
    # On a GPU it is the allocator's reserve that has to fit.
    needed = reserved if memory.reserved_by_rank else peak
    return {"peak_mib": peak, "reserved_mib": reserved, "needed_mib": needed}
