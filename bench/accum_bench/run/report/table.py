"""The report's one table, as text for either page."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from accum_bench.report.phrases import DEVICE_NAMES, number, relative_error, with_interval
from accum_bench.results.schema import SHARDED
from accum_bench.run.report.summary import MIB

_VERDICTS = {"pass": "✓ pass", "fail": "✗ WRONG", "inconclusive": "? inconclusive"}


@dataclass(frozen=True)
class Column:
    title: str
    field: str  # of the summary; what the column sorts by
    text: Callable[[Any], str] | None = None
    numeric: bool = True

    def cell(self, row: Any) -> "Cell":
        value = getattr(row, self.field)
        if pd.isna(value):
            return Cell("", "", self.numeric)
        key = "Infinity" if self.numeric and math.isinf(value) else str(value)
        return Cell(self.text(row) if self.text else str(value), key, self.numeric)


@dataclass(frozen=True)
class Cell:
    text: str
    sort_key: str
    numeric: bool


@dataclass(frozen=True)
class Line:
    cells: list[Cell]
    verdict: str
    wins: bool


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
        Column("collectives", "collectives"),
        Column("comm. MiB", "collective_bytes", _communicated),
        Column("status", "status", numeric=False),
        Column("note", "note", numeric=False),
    ]
    columns = [column for column in candidates if _tells_something(summary, column.field)]
    return columns, lines_of(summary, columns, winners)


def lines_of(rows: pd.DataFrame, columns: list[Column], winners: set[int]) -> list[Line]:
    return [
        Line([column.cell(row) for column in columns], row.verdict, row.Index in winners)
        for row in rows.itertuples()
    ]


def verdict_column(winners: set[int]) -> Column:
    def text(row: Any) -> str:
        return "★ fastest" if row.Index in winners else _VERDICTS.get(row.verdict, "")

    return Column("verdict", "verdict", text, numeric=False)


def interval(field: str) -> Callable[[Any], str]:
    return lambda row: with_interval(*(getattr(row, field + end) for end in ("", "_low", "_high")))


def _communicated(row: Any) -> str:
    return number(row.collective_bytes / MIB) if row.collective_bytes else "0"


def _tells_something(summary: pd.DataFrame, field: str) -> bool:
    values = summary[field]
    if field in ("parallel", "sync"):
        return summary.parallel.isin(SHARDED).any() or summary.sync_each.any()
    if field in ("workload", "device", "precision", "batch"):
        return values.nunique() > 1  # otherwise the title says it
    return any(value != "" for value in values.dropna())
