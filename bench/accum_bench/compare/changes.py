"""The changes that need no statistics: of verdicts, and of memory, which repeats exactly."""

from dataclasses import dataclass, field

from accum_bench.compare.sides import Row
from accum_bench.errors import ExitStatus
from accum_bench.report.phrases import number, plural, relative_error

Pairs = dict[str, tuple[Row, Row]]

FINISH_NEW = "NEW did not finish these. Finish it with --resume."
FINISH_OLD = "OLD did not finish these, so there is nothing to hold NEW against. Use --resume."
NOT_IN_NEW = "NEW lacks these. Run it with OLD's options and packages, or make a new OLD."
_NO_VERDICT = "NEW has no verdict for these. Its report gives the cause to mend."
_FINISHED = ("ok", "verified")
_BROKEN = ("oom", "crash", "timeout")
_UNJUDGED = ("skipped", "other_work")
_LEAST_MIB = 0.01


@dataclass
class Changes:
    compared: int
    unit: str
    warnings: list[str]
    worse: list[str] = field(default_factory=list)
    better: list[str] = field(default_factory=list)
    other: list[str] = field(default_factory=list)  # neither worse nor better
    unjudged: dict[str, list[str]] = field(default_factory=dict)  # by reason and way forward

    def cannot_tell(self, reason: str, *lines: str) -> None:
        self.unjudged.setdefault(reason, []).extend(lines)

    @property
    def status(self) -> ExitStatus:
        if self.worse:
            return ExitStatus.CHECK_FAILED
        return ExitStatus.INCONCLUSIVE if self.unjudged else ExitStatus.DONE


def compare_verdicts(pairs: Pairs, changes: Changes) -> None:
    for name, (old, new) in pairs.items():
        before, after = _outcome(old), _outcome(new)
        line = f"{name}: {_state(old)} -> {_state(new)}"
        if after == "unfinished":
            changes.cannot_tell(FINISH_NEW, line)
        elif before == "unfinished":
            changes.cannot_tell(FINISH_OLD, line)
        elif _is_worse(before, after, new.was_checked):
            changes.worse.append(line)
        elif after == "inconclusive" or (after in _UNJUDGED and old.status in _FINISHED):
            changes.cannot_tell(_NO_VERDICT, line)
        elif old.status in _FINISHED and new.status not in _FINISHED:
            changes.cannot_tell(NOT_IN_NEW, line)
        elif "screened" in (before, after):
            continue  # peers drops a slower size after one round
        elif _is_worse(after, before, was_checked=True):
            changes.better.append(line)
        elif (before, old.cause) != (after, new.cause):
            changes.other.append(line)
        if new.training in _BROKEN and old.training not in ("", "unfinished", *_BROKEN):
            changes.worse.append(f"{name}: its training finished -> {new.training}")
        if (old.status, new.status) == ("ok", "verified"):
            changes.cannot_tell(NOT_IN_NEW, f"{name}: its time and memory")
    ran = (*_FINISHED, "screened")
    if neither := sum(all(row.status not in ran for row in pair) for pair in pairs.values()):
        changes.warnings.append(f"{plural(neither, changes.unit)} finished in neither run.")
    if neither == len(pairs) and not changes.unjudged:
        changes.cannot_tell("None of these finished in either run. The reports say why.", *pairs)


def compare_memory(pairs: Pairs, threshold: float, changes: Changes) -> None:
    for name, (old, new) in pairs.items():
        low, high = sorted((old.peak_mib, new.peak_mib))  # with a NaN, neither is larger
        if high > (1 + threshold) * low and high - low > _LEAST_MIB:
            (changes.worse if new.peak_mib == high else changes.better).append(
                f"{name}: peak memory {number(old.peak_mib)} -> {number(new.peak_mib)} MiB "
                f"({new.peak_mib / old.peak_mib - 1:+.0%})"
            )


def _outcome(row: Row) -> str:
    return row.verdict if row.status in _FINISHED else row.status


def _is_worse(before: str, after: str, was_checked: bool) -> bool:
    if after == "inconclusive":  # a check that gave no figures shows nothing
        return before == "pass" and was_checked
    if after == "fail":
        return before in ("pass", "inconclusive")
    return after in _BROKEN and before in ("pass", "inconclusive", "fail", "screened")


def _state(row: Row) -> str:
    if _outcome(row) != "fail":
        return _outcome(row)
    return f"fail ({', '.join(filter(None, (row.cause, relative_error(row.grad_error))))})"
