"""accum-bench compare."""

import sys
from pathlib import Path

from accum_bench.compare import compare
from accum_bench.errors import ExitStatus, InputError
from accum_bench.report.wording import plural


def compare_folders(old: Path, new: Path, threshold: float) -> ExitStatus:
    if not threshold >= 0:
        raise InputError("--threshold is a percentage of 0 or more.")
    found = compare(old, new, threshold / 100)
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    groups = {"WORSE": found.worse, "Better": found.better, "Not judged": found.unjudged}
    for title, lines in groups.items():
        if lines:
            print("\n".join([f"{title}:", *(f"  {line}" for line in lines), ""]))
    compared = f"Compared {plural(found.compared, found.unit)}"
    if found.worse:
        print(f"{compared}: {plural(len(found.worse), 'change')} for the worse.")
        return ExitStatus.CHECK_FAILED
    if found.better or found.unjudged:
        print(f"{compared}: no measurable difference for the worse.")
    else:
        print(f"{compared}: no measurable difference.")
    return ExitStatus.DONE
