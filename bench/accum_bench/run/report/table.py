"""The columns of a run's table."""

from typing import Any

import pandas as pd

from accum_bench.report.phrases import DEVICE_NAMES, MIB, number, relative_error
from accum_bench.report.table import Column, Line, interval, lines_of, verdict_column
from accum_bench.results.schema import SHARDED


def build_table(summary: pd.DataFrame, winners: set[int]) -> tuple[list[Column], list[Line]]:
    on = "/".join(DEVICE_NAMES[device] for device in summary.device.unique())
    candidates = [
        Column("workload", "workload", numeric=False),
        Column("device", "device", lambda row: DEVICE_NAMES[row.device], numeric=False),
        Column("precision", "precision", numeric=False),
        Column("batch", "batch"),
        Column("ranks", "ranks"),
        Column("parallel", "parallel", numeric=False),
        Column("strategy", "strategy", numeric=False),
        Column("sync", "sync", numeric=False),
        Column("micro-batch", "micro_batch"),
        Column("k", "k"),
        verdict_column(winners),
        Column("gradient error", "grad_error", lambda row: relative_error(row.grad_error)),
        Column(
            f"{on} {' or '.join(summary.unit.unique())}/s", "tokens_per_s", interval("tokens_per_s")
        ),
        Column(f"{on} step, ms", "step_ms", interval("step_ms")),
        Column("peak MiB", "peak_mib", lambda row: number(row.peak_mib)),
        Column("reserved MiB", "reserved_mib", lambda row: number(row.reserved_mib)),
        Column("padded ÷ real", "padded_per_real", lambda row: number(row.padded_per_real)),
        Column("useful FLOP/s ÷ best", "useful_share", lambda row: f"{row.useful_share:.0%}"),
        Column("collectives", "collectives"),
        Column("comm. MiB", "collective_bytes", _communicated),
        Column("held-out loss", "held_out_loss", lambda row: f"{row.held_out_loss:#.5g}"),
        Column("weight distance", "weight_distance", _distance),
        Column("after training", "training", numeric=False),
        Column("status", "status", numeric=False),
        Column("note", "note", numeric=False),
    ]
    columns = [column for column in candidates if _tells_something(summary, column.field)]
    return columns, lines_of(summary, columns, winners)


def _distance(row: Any) -> str:
    return relative_error(row.weight_distance) if row.weight_distance else "0"


def _communicated(row: Any) -> str:
    return number(row.collective_bytes / MIB) if row.collective_bytes else "0"


def _tells_something(summary: pd.DataFrame, field: str) -> bool:
    values = summary[field]
    if field in ("parallel", "sync"):
        return summary.parallel.isin(SHARDED).any() or summary.sync_each.any()
    if field in ("workload", "device", "precision", "batch"):
        return values.nunique() > 1  # otherwise the title says it
    return any(value != "" for value in values.dropna())
