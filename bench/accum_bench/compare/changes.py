"""The changes that need no statistics: of verdicts, and of memory, which repeats exactly."""

from dataclasses import dataclass, field
from typing import Any

from accum_bench.report.wording import number, relative_error

Pairs = dict[str, tuple[Any, Any]]

_NEVER_RAN = ("unfinished", "not installed", "screened")
_LEAST_MIB = 0.01


@dataclass
class Changes:
    compared: int
    unit: str
    warnings: list[str]
    worse: list[str] = field(default_factory=list)
    better: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)


def compare_verdicts(pairs: Pairs, changes: Changes) -> None:
    for name, (old, new) in pairs.items():
        line = f"{name}: {_state(old)} -> {_state(new)}"
        if old.status in _NEVER_RAN or new.status in _NEVER_RAN:
            if old.status != new.status and "screened" not in (old.status, new.status):
                changes.unjudged.append(line)
        elif _rank(new) > _rank(old):
            changes.worse.append(line)
        elif _rank(new) < _rank(old):
            changes.better.append(line)
        elif getattr(old, "cause", "") != getattr(new, "cause", ""):
            changes.unjudged.append(line)


def compare_memory(pairs: Pairs, threshold: float, changes: Changes) -> None:
    for name, (old, new) in pairs.items():
        low, high = sorted((old.peak_mib, new.peak_mib))
        if high > (1 + threshold) * low and high - low > _LEAST_MIB:
            (changes.worse if new.peak_mib == high else changes.better).append(
                f"{name}: peak memory {number(old.peak_mib)} -> {number(new.peak_mib)} MiB "
                f"({new.peak_mib / old.peak_mib - 1:+.0%})"
            )


def _rank(row: Any) -> int:
    if row.status not in ("ok", "verified"):
        return 3
    return ["pass", "inconclusive", "fail"].index(row.verdict)


def _state(row: Any) -> str:
    if row.status not in ("ok", "verified"):
        return row.status
    details = getattr(row, "cause", ""), relative_error(row.grad_error)
    return f"fail ({', '.join(filter(None, details))})" if row.verdict == "fail" else row.verdict
