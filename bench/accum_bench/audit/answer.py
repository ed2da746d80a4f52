"""An audit's answer, in words and for programs."""

import math
import textwrap
from itertools import groupby
from typing import Any

from accum_bench.audit.analysis import coverage
from accum_bench.audit.analysis.conclusion import Conclusion
from accum_bench.audit.analysis.records import Step
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.guard.kinds import Guard
from accum_impls.bench_api import percent

_MOST_STEPS_SHOWN = 12
_FIRST_SHOWN = 3
_WIDTH = 100


def in_words(conclusion: Conclusion, guard: Guard) -> str:
    lists = {"Turned off": coverage.turned_off(conclusion.marks)}
    if conclusion.verdict:
        lists = {
            "Not exercised": coverage.not_exercised(conclusion),
            **lists,
        }
    blocks = [str(conclusion.verdict), _table(conclusion.pairs)]
    blocks += [
        f"{title}:\n" + "\n".join(f"  - {each}" for each in items) for title, items in lists.items()
    ]
    blocks.append(f"Guard: {guard.name}. {guard.summary}")
    lines = "\n\n".join(blocks).splitlines()
    return "\n".join(map(_wrapped, lines))


def as_json(conclusion: Conclusion, guard: Guard) -> dict[str, Any]:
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
    return conclusion.verdict.as_json() | {
        "steps": steps,
        "not_exercised": coverage.not_exercised(conclusion),
        "turned_off": coverage.turned_off(conclusion.marks),
        "guard": guard.name,
    }


def _wrapped(line: str) -> str:
    if line.startswith("  ") and not line.startswith("  - "):
        return line
    indent = "    " if line.startswith("  - ") else ""
    return textwrap.fill(
        line, _WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _table(pairs: list[Pair]) -> str:
    early = [pair for pair in pairs if pair.step <= _FIRST_SHOWN]
    later = (pair for pair in pairs if pair.step > _FIRST_SHOWN)
    odd = [pair for pair in later if pair.is_short or not pair.error <= pair.tolerance]
    shown = (early + odd)[:_MOST_STEPS_SHOWN]
    rows = [["step", "reference rows", "accumulated rows", "same rows", "error", "learning rate"]]
    rows += map(_cells, shown)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    hidden = len(pairs) - len(shown)
    return "\n".join(
        [*lines, f"  and {hidden} more, up to step {pairs[-1].step}"] if hidden else lines
    )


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
