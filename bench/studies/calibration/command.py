"""What `nox -s calibrate` runs."""

import csv
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from accum_bench.errors import ExitStatus, InputError, first_line
from accum_bench.process import machine
from accum_bench.results import store
from studies.calibration import campaign
from studies.calibration.page import write_page
from studies.calibration.records import SUMMARY_FILE, TRIALS_FILE, Calibration, Trial

Item = TypeVar("Item")


def calibrate(
    out: Annotated[Path | None, typer.Option(help="A new or empty folder.")] = None,
    cases: Annotated[int, typer.Option(min=100, help="Correct cases on one rank.")] = 10_000,
    trials_only: Annotated[bool, typer.Option(help="Leave out time and memory.")] = False,
    commands_only: Annotated[bool, typer.Option(help="Time the commands in --out again.")] = False,
) -> None:
    """Measure the verifier and write a report. Exits with 1 if it misses a target."""
    started = datetime.now(timezone.utc)
    out = out or Path("results", started.strftime("calibration-%Y-%m-%d-%H%M%S"))
    command = shlex.join(["nox", "-s", "calibrate", "--", *sys.argv[1:]])
    try:
        if commands_only:
            stored = Calibration.model_validate_json((out / SUMMARY_FILE).read_bytes())
            write_page(out)  # as it stands, so that a page of the user's is refused at once
            stored.command = f"{stored.command.splitlines()[0]}\n{command}"
        else:
            store.require_unused(out)
            out.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError, ValueError) as error:
        print(f"calibrate: {first_line(error)}", file=sys.stderr)
        raise typer.Exit(ExitStatus.BAD_INPUT) from None
    if not commands_only:
        with (out / TRIALS_FILE).open("x", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Trial._fields)
            writer.writerows(_counting("trials", campaign.run_trials(cases), every=500))
        stored = Calibration(
            started=started.isoformat(timespec="seconds"),
            command=command,
            environment=machine.describe([]),
            commands=[],
            footprints=[] if trials_only else [*_counting("checks", campaign.run_footprints(), 1)],
        )
    if not trials_only:
        stored.commands = [*_counting("commands", campaign.run_commands(), 4)]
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
