"""One row for each entrant and size: its status, verdict and figures."""

import math
from statistics import median
from typing import Any

import pandas as pd

from accum_bench.errors import ExitStatus
from accum_bench.peers.entrants import ENTRANTS
from accum_bench.report.phrases import MIB
from accum_bench.results.schema import Ceiling, EpochCheck, EpochTiming, Failure
from accum_bench.results.statistics import estimate, speed_up
from accum_bench.results.store import Results
from accum_impls.bench_api import judge_in_fp32

_INTERVALS = ["step_ms", "tokens_per_s", "speed_ratio"]
CSV_COLUMNS = [
    *["workload", "device", "precision", "batch", "ranks", "strategy", "micro_batch", "status"],
    *[
        "verdict",
        "grad_error",
        *(name + end for name in _INTERVALS for end in ("", "_low", "_high")),
    ],
    *["peak_mib", "resident_mib", "padded_per_real", "k", "useful_share", "launches", "note"],
]


def summarize(results: Results) -> pd.DataFrame:
    """`speed_ratio` is against the fastest peer at the limit, and `seconds` each round's step."""
    rows = [_row(results, index) for index in range(len(results.header.configurations))]
    frame = pd.DataFrame(
        rows, columns=[*CSV_COLUMNS, "seconds", "is_peer", "at_limit", "sync_each"]
    )
    if (peer := fastest(frame[frame.is_peer & frame.at_limit])) is not None:
        for row in frame[frame.launches > 0].itertuples():
            ratio = list(speed_up(row.seconds, peer.seconds))
            frame.loc[row.Index, ["speed_ratio", "speed_ratio_low", "speed_ratio_high"]] = ratio
    return frame


def fastest(rows: pd.DataFrame) -> Any:
    finished = rows[rows.status == "ok"]
    return None if finished.empty else finished.loc[finished.tokens_per_s.idxmax()]


def outcome(frame: pd.DataFrame) -> tuple[ExitStatus, str]:
    """A peer's wrong gradient is a result."""
    finished = frame.status == "ok"
    for rows, status, what in (
        (~frame.is_peer & (frame.verdict == "fail"), ExitStatus.CHECK_FAILED, "of ours were wrong"),
        (
            frame.status.isin(["crash", "timeout"]) | (not finished.any()),
            ExitStatus.LAUNCH_FAILED,
            "did not finish",
        ),
        (
            (frame.status == "other_work") | (finished & (frame.verdict == "inconclusive")),
            ExitStatus.INCONCLUSIVE,
            "could not be judged",
        ),
    ):
        if rows.any():
            return status, f"{rows.sum()} of {len(rows)} configurations {what}; see the table."
    return ExitStatus.DONE, ""


def _row(results: Results, index: int) -> dict[str, Any]:
    header, own = results.header, results.header.configurations[index]
    timings = [each for each in results.of(EpochTiming) if each.configuration == index]
    check = next((each for each in results.of(EpochCheck) if each.configuration == index), None)
    failures = [e for e in results.of(Failure) if e.configuration == index or e.stage == "oracle"]
    row = own.model_dump() | {"verdict": "", "note": "", "launches": 0}
    row["is_peer"] = ENTRANTS[own.strategy].is_peer
    row["at_limit"] = own.micro_batch == header.configurations[0].micro_batch
    if failures:
        note = f"in {failures[0].stage}: {failures[0].message}"
        return row | {"status": failures[0].status, "note": note}
    if not all(each.same_work for each in timings):
        note = "its tokens or steps were not the others', so its time is not shown"
        return row | {"status": "other_work", "note": note}
    if timings:
        row |= _speed(timings, header.steps, results.of(Ceiling)[0])
    if check is None:
        is_screened = len(timings) == 1 and not row["at_limit"]
        return row | {"status": "screened" if is_screened else "unfinished"}
    figures = {"grad_error": check.error, "peak_mib": check.allocated / MIB}
    return row | figures | {"status": "ok", "verdict": _verdict(check)}


def _verdict(check: EpochCheck) -> str:
    figures = check.error, check.tolerance_used, check.baseline_error
    return judge_in_fp32(*figures, has_pattern=check.is_reweighted)


def _speed(timings: list[EpochTiming], steps: int, ceiling: Ceiling) -> dict[str, Any]:
    first, epoch = timings[0], estimate([each.seconds for each in timings])
    growths = [each.resident_growth for each in timings if each.resident_growth is not None]
    return {
        "seconds": {each.repeat: each.seconds / steps for each in timings},
        "launches": len(timings),
        "step_ms": 1000 * epoch.value / steps,
        "step_ms_low": 1000 * epoch.low / steps,
        "step_ms_high": 1000 * epoch.high / steps,
        "tokens_per_s": first.tokens / epoch.value,
        "tokens_per_s_low": first.tokens / epoch.high,
        "tokens_per_s_high": first.tokens / epoch.low,
        "resident_mib": median(growths) / MIB if growths else math.nan,
        "padded_per_real": first.positions / first.tokens,
        "k": first.passes / steps,
        "useful_share": ceiling.useful_flops / epoch.value / ceiling.matmul_flops_per_s,
    }
