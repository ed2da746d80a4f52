"""What `nox -s calibrate` runs."""

import csv
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from accum_bench import machine, store
from accum_bench.calibration import campaign
from accum_bench.calibration.page import write_page
from accum_bench.calibration.records import SUMMARY_FILE, TRIALS_FILE, Calibration, Trial
from accum_bench.errors import ExitStatus, InputError

Item = TypeVar("Item")


def calibrate(
    out: Annotated[Path | None, typer.Option(help="A new or empty folder.")] = None,
    cases: Annotated[int, typer.Option(min=100, help="Correct cases on one rank.")] = 10_000,
    trials_only: Annotated[bool, typer.Option(help="Leave out time and memory.")] = False,
) -> None:
    """Measure the verifier and write a report. Exits with 1 if it misses a target."""
    started = datetime.now(timezone.utc)
    out = out or Path("results", started.strftime("calibration-%Y-%m-%d-%H%M%S"))
    try:
        store.require_unused(out)
        out.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        print(f"calibrate: {error}", file=sys.stderr)
        raise typer.Exit(ExitStatus.BAD_INPUT) from None
    with (out / TRIALS_FILE).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Trial._fields)
        writer.writerows(_counting("trials", campaign.run_trials(cases), every=500))
    stored = Calibration(
        started=started.isoformat(timespec="seconds"),
        command=shlex.join(["nox", "-s", "calibrate", "--", *sys.argv[1:]]),
        environment=machine.describe([]),
        commands=[] if trials_only else list(_counting("commands", campaign.run_commands(), 4)),
        footprints=[] if trials_only else list(_counting("checks", campaign.run_footprints(), 1)),
    )
    (out / SUMMARY_FILE).write_text(stored.model_dump_json(indent=1) + "\n", encoding="utf-8")
    targets = write_page(out)
    for target in targets:
        print(f"{'met   ' if target.is_met else 'MISSED'} {target.name}: {target.measured}")
    print(f"Report: {out / 'README.md'}")
    raise typer.Exit(ExitStatus.DONE if all(t.is_met for t in targets) else ExitStatus.CHECK_FAILED)


def _counting(what: str, items: Iterator[Item], every: int) -> Iterator[Item]:
    print(f"Starting the {what}", file=sys.stderr)
    for done, item in enumerate(items, start=1):
        if done % every == 0:
            print(f"{done:,} {what} done", file=sys.stderr)
        yield item


if __name__ == "__main__":
    typer.run(calibrate)
