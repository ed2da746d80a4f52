"""What `nox -s calibrate` runs."""

import csv
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from accum_bench.errors import ExitStatus
from accum_bench.process import machine
from studies.calibration import campaign
from studies.calibration.page import draw, targets_of
from studies.calibration.records import SUMMARY_FILE, TRIALS_FILE, Calibration, Trial
from studies.harness import (
    Redraw,
    command_line,
    run_study,
    write_page,
)

Item = TypeVar("Item")


def calibrate(
    out: Annotated[Path | None, typer.Option(help="A new or empty folder.")] = None,
    cases: Annotated[int, typer.Option(min=100, help="Correct cases on one rank.")] = 10_000,
    trials_only: Annotated[bool, typer.Option(help="Leave out time and memory.")] = False,
    commands_only: Annotated[bool, typer.Option(help="Time the commands in --out again.")] = False,
    redraw: Redraw = False,
) -> None:
    """Measure the verifier and write a report. Exits with 1 if it misses a target."""
    out = out or Path("results", f"calibration-{datetime.now():%Y-%m-%d-%H%M%S}")
    if commands_only:
        write_page(out, draw)  # as it stands, so that a page of the user's is refused at once
        _time_commands_again(out)
    run_study(out, partial(_measure, out, cases, trials_only), draw, redraw or commands_only)
    targets = targets_of(out)
    for target in targets:
        print(f"{'met   ' if target.is_met else 'MISSED'} {target.name}: {target.measured}")
    raise typer.Exit(ExitStatus.DONE if all(t.is_met for t in targets) else ExitStatus.CHECK_FAILED)


def _measure(out: Path, cases: int, trials_only: bool) -> None:
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    with (out / TRIALS_FILE).open("x", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Trial._fields)
        writer.writerows(_counting("trials", campaign.run_trials(cases), every=500))
    stored = Calibration(
        started=started,
        command=command_line(),
        environment=machine.describe([]),
        footprints=[] if trials_only else [*_counting("checks", campaign.run_footprints(), 1)],
        commands=[] if trials_only else [*_counting("commands", campaign.run_commands(), 4)],
    )
    _store(out, stored)


def _time_commands_again(out: Path) -> None:
    stored = Calibration.model_validate_json((out / SUMMARY_FILE).read_bytes())
    stored.command = f"{stored.command.splitlines()[0]}\n{command_line()}"
    stored.commands = [*_counting("commands", campaign.run_commands(), 4)]
    _store(out, stored)


def _store(out: Path, stored: Calibration) -> None:
    (out / SUMMARY_FILE).write_text(stored.model_dump_json(indent=1) + "\n", encoding="utf-8")


def _counting(what: str, items: Iterator[Item], every: int) -> Iterator[Item]:
    print(f"Starting the {what}", file=sys.stderr)
    for done, item in enumerate(items, start=1):
        if done % every == 0:
            print(f"{done:,} {what} done", file=sys.stderr)
        yield item
