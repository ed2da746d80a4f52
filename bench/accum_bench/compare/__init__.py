"""Finds what got worse between two stored results."""

from pathlib import Path

from accum_bench import store
from accum_bench.compare.changes import Changes, compare_memory, compare_verdicts
from accum_bench.compare.sides import differences, side_of
from accum_bench.compare.speed import compare_speed
from accum_bench.errors import InputError
from accum_bench.report.wording import plural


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
    pairs = {name: (old.rows[name], new.rows[name]) for name in old.rows if name in new.rows}
    unit = "cell" if kinds[0] == "survey" else "configuration"
    if not pairs:
        raise InputError(f"{old_folder} and {new_folder} have no {unit} in common.")
    changes = Changes(len(pairs), unit, differences(old, new))
    for side, name in ((old, "OLD"), (new, "NEW")):
        if alone := len(side.rows) - len(pairs):
            changes.warnings.append(f"only {name} has {plural(alone, unit)}, which are left out.")
    compare_verdicts(pairs, changes)
    if kinds[0] != "survey":
        measured = {
            name: pair for name, pair in pairs.items() if all(e.status == "ok" for e in pair)
        }
        compare_memory(measured, threshold, changes)
        compare_speed(measured, threshold, changes)
    return changes
