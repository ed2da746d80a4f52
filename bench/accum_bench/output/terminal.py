"""What the terminal shows: progress on standard error, the answer on standard output."""

import csv
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from accum_bench.report.answer import Report

_QUIET_S = 10
_METRICS = "strategy batch micro_batch ranks parallel sync precision status verdict grad_error"
_METRICS += " step_ms tokens_per_s peak_mib held_out_loss weight_distance"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class ProgressDisplay:
    """A bar on a terminal; elsewhere a plain line for each launch, and every few seconds."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            # Drawn only when a task ends: a refreshing thread would take time from the ranks.
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("")
        self._started = self._last_line = time.monotonic()
        self._last_launch = ""

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def show(self, done: int, total: int, activity: str) -> None:
        now, launch = time.monotonic(), activity.partition(":")[0]
        if self._console.is_terminal:
            redraw = now - self._last_line > 0.2 or launch != self._last_launch
            self._bar.update(
                self._task, completed=done, total=total, description=activity, refresh=redraw
            )
        elif redraw := (now - self._last_line > _QUIET_S or launch != self._last_launch):
            minutes, seconds = divmod(int(now - self._started), 60)
            self.say(f"[{minutes}:{seconds:02}] {done}/{total} {activity}")
        if redraw:
            self._last_line, self._last_launch = now, launch


def print_report(report: Report, folder: Path) -> None:
    for answer in report.answers:
        print(f"\n{answer.title}\n{answer.headline}")
        for finding in answer.findings:
            print(f"- {finding}")
        if answer.training:
            print("\nDoes it matter?", *answer.training, sep="\n- ")
    print(f"\nReport: {folder / 'index.html'} (also README.md and summary.csv)")


def print_metric_lines(folder: Path) -> None:
    """One line for each configuration. What was not measured is left out."""
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            print(" ".join(f"{name}={row[name]};" for name in _METRICS.split() if row[name]))


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def show(self, done: int, total: int, activity: str) -> None: ...
