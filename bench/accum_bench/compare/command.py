"""accum-bench compare."""

import sys
from pathlib import Path

from accum_bench.compare import compare
from accum_bench.errors import ExitStatus, InputError
from accum_bench.report.phrases import plural

_MOST_LINES = 10  # for one reason


def compare_folders(old: Path, new: Path, threshold: float) -> ExitStatus:
    if not threshold >= 0:
        raise InputError("--threshold is a percentage of 0 or more.")
    found = compare(old, new, threshold / 100)
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    groups = {"WORSE:": found.worse, "Better:": found.better, "Also changed:": found.other}
    for reason, lines in found.unjudged.items():
        more = [f"and {len(lines) - _MOST_LINES:,} more"] if len(lines) > _MOST_LINES else []
        groups[f"CANNOT TELL. {reason}"] = lines[:_MOST_LINES] + more
    for title, lines in groups.items():
        if lines:
            print("\n".join([title, *(f"  {line}" for line in lines), ""]))
    compared = f"Compared {plural(found.compared, found.unit)}"
    if found.worse:
        print(f"{compared}: {plural(len(found.worse), 'change')} for the worse.")
    elif found.unjudged:
        print(f"{compared}: inconclusive. It cannot tell whether NEW is worse.")
    else:
        print(f"{compared}: nothing is worse by more than the threshold of {threshold:g}%.")
    return found.status
