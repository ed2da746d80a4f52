"""A report's table, as text for either page and as CSV."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from accum_bench.report.phrases import with_interval


def write_csv(summary: pd.DataFrame, path: Path, columns: list[str]) -> None:
    table = summary[columns].copy()
    for column in columns:  # a spreadsheet would run such text as a formula
        if any(isinstance(value, str) for value in table[column]):
            table[column] = table[column].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    table.to_csv(path, index=False, float_format="%.6g")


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
