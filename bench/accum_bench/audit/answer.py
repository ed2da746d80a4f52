"""An audit's answer, in words and for programs."""

import math
import textwrap
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from accum_bench.audit.analysis import coverage
from accum_bench.audit.analysis.conclusion import Conclusion
from accum_bench.audit.analysis.records import Step
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.guard.kinds import Guard
from accum_impls.bench_api import percent
from accum_impls.verify import Verdict

MOST_STEPS_SHOWN = 12
FIRST_SHOWN = 3
_WIDTH = 100


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    table: str
    steps: list[dict[str, Any]]
    not_exercised: list[str]
    turned_off: list[str]

    def in_words(self, guard: Guard) -> str:
        lists = {"Not exercised": self.not_exercised} if self.verdict else {}
        lists["Turned off"] = self.turned_off
        blocks = [str(self.verdict), self.table]
        blocks += [
            f"{title}:\n" + "\n".join(f"  - {each}" for each in items)
            for title, items in lists.items()
        ]
        blocks.append(f"Guard: {guard.name}. {guard.summary}")
        lines = "\n\n".join(filter(None, blocks)).splitlines()
        return "\n".join(map(_wrapped, lines))

    def as_json(self, guard: Guard) -> dict[str, Any]:
        return self.verdict.as_json() | {
            "steps": self.steps,
            "not_exercised": self.not_exercised,
            "turned_off": self.turned_off,
            "guard": guard.name,
        }


def of_two_runs(conclusion: Conclusion) -> Answer:
    steps = [
        {
            "step": pair.step,
            "optimizer": pair.reference.first.optimizer + 1,
            "reference_rows": pair.reference.rows,
            "accumulated_rows": pair.accumulated.rows,
            "same_samples": pair.same_samples,
            "error": pair.error if math.isfinite(pair.error) else None,
        }
        for pair in conclusion.pairs
    ]
    gaps, turned_off = coverage.not_exercised(conclusion), coverage.turned_off(conclusion.marks)
    return Answer(conclusion.verdict, _table(conclusion.pairs), steps, gaps, turned_off)


def aligned(rows: list[list[str]], hidden: int, last_step: int) -> str:
    """A table of steps, of which so many are left out."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, f"  and {hidden} more, up to step {last_step}"] if hidden else lines)


def _wrapped(line: str) -> str:
    if line.startswith("  ") and not line.startswith("  - "):
        return line
    indent = "    " if line.startswith("  - ") else ""
    return textwrap.fill(
        line, _WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _table(pairs: list[Pair]) -> str:
    early = [pair for pair in pairs if pair.step <= FIRST_SHOWN]
    later = (pair for pair in pairs if pair.step > FIRST_SHOWN)
    odd = [pair for pair in later if pair.is_short or not pair.error <= pair.tolerance]
    shown = (early + odd)[:MOST_STEPS_SHOWN]
    rows = [["step", "reference rows", "accumulated rows", "same rows", "error", "learning rate"]]
    rows += map(_cells, shown)
    return aligned(rows, len(pairs) - len(shown), pairs[-1].step if pairs else 0)


def _cells(pair: Pair) -> list[str]:
    is_right = pair.has_same_parameters and pair.agrees(pair.comparison)
    same = {True: "yes", False: "no", None: "unknown"}[is_right or pair.same_samples]
    due, got = (f"{max(each or 0 for each in step.first.rates):.3g}" for step in pair.steps)
    return [
        pair.label.removeprefix("step "),
        *map(_rows, pair.steps),
        same,
        percent(pair.error) if math.isfinite(pair.error) else "none",
        got if got == due else f"{got}, not {due}",
    ]


def _rows(step: Step) -> str:
    """Such as 10 = 2 × 4 + 2."""
    sizes = [rows for rank in step.rows_by_rank for rows in rank]
    if len(sizes) <= 1:
        return str(step.rows or "unknown")
    if len(step.shares) > 1 or len(set(sizes)) > 2:
        sizes.sort(reverse=True)
    runs = [(len(list(same)), rows) for rows, same in groupby(sizes)]
    parts = [f"{count} × {rows}" if count > 1 else str(rows) for count, rows in runs]
    on_ranks = f", {len(step.shares)} ranks" if len(step.shares) > 1 else ""
    shown = [*parts[:4], "…"] if len(parts) > 4 else parts
    return f"{step.rows} = {' + '.join(shown)}{on_ranks}"
