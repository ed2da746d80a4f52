"""Finds what got worse between two stored results, and what cannot be told from them."""

import math
from dataclasses import replace
from pathlib import Path

from accum_bench.compare.changes import (
    FINISH_NEW,
    NOT_IN_NEW,
    Changes,
    Pairs,
    compare_memory,
    compare_verdicts,
)
from accum_bench.compare.sides import Row, Side, differences, side_of
from accum_bench.compare.speed import compare_speed
from accum_bench.errors import InputError
from accum_bench.report.phrases import plural
from accum_bench.results import store

_OTHER_WORK = "These had another model, other rows or other --steps. Make both runs on the same."
_OTHER_MACHINE = "These were timed on other hardware or threads. Make both runs on one machine."


def compare(old_folder: Path, new_folder: Path, threshold: float) -> Changes:
    folders = [
        each.parent if each.name == store.FILE_NAME else each for each in (old_folder, new_folder)
    ]
    kinds = [store.first_line(folder)["kind"] for folder in folders]
    if kinds[0] != kinds[1]:
        raise InputError(f"OLD is from accum-bench {kinds[0]}, and NEW from {kinds[1]}.")
    old, new = (side_of(folder, kinds[0]) for folder in folders)
    if old.sole_workload and new.sole_workload:  # a file's name need not keep two runs apart
        old, new = old.without_workloads(), new.without_workloads()
    pairs = {
        name: _pair(row, new.rows[name], new) for name, row in old.rows.items() if name in new.rows
    }
    unit = "cell" if kinds[0] == "survey" else "configuration"
    if not pairs:
        raise InputError(f"{old_folder} and {new_folder} have no {unit} in common.")
    changes = Changes(len(pairs), unit, list(differences(old, new).values()))
    for name, row in old.rows.items():
        if name not in pairs and row.status not in ("not installed", "skipped"):
            changes.cannot_tell(NOT_IN_NEW, name)
    if added := len(new.rows) - len(pairs):
        changes.warnings.append(f"{plural(added, unit)} that only NEW has went uncompared.")
    compare_verdicts(pairs, changes)
    _compare_costs(pairs, old, new, threshold, changes)
    return changes


def _pair(old: Row, new: Row, side: Side) -> tuple[Row, Row]:
    """peers keeps each entrant's fastest size, so OLD's is held against NEW's if they differ."""
    kept = [each for each in side.rows.values() if each.strategy == old.strategy and each.seconds]
    if (old.status, new.status) == ("ok", "screened") and kept:
        return old, replace(min(kept, key=lambda each: each.step_ms), peak_mib=math.nan)
    return old, new


def _compare_costs(pairs: Pairs, old: Side, new: Side, threshold: float, changes: Changes) -> None:
    differing, same_work, timed = differences(old, new), {}, {}
    for name, (before, after) in pairs.items():
        is_timed = bool(before.seconds and after.seconds)
        if before.work != after.work or (is_timed and before.tokens != after.tokens):
            changes.cannot_tell(_OTHER_WORK, name)
        elif is_timed:
            same_work[name] = before, after
            if len(after.seconds) < new.repeats:
                changes.cannot_tell(FINISH_NEW, f"{name}: {len(after.seconds)} of its launches")
            if "hardware" in differing or before.threads != after.threads:
                changes.cannot_tell(_OTHER_MACHINE, name)
            else:
                timed[name] = before, after
    compare_memory(same_work, threshold, changes)
    compare_speed(timed, threshold, "software" not in differing, changes)
