"""The options of accum-bench report."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from accum_bench.report.answer import Report

EXAMPLE = "Example: accum-bench report reports/cpu"

_PAGES = {
    "run": "accum_bench.run.report.page",
    "peers": "accum_bench.peers.page",
    "survey": "accum_bench.survey.page",
}


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with results.jsonl.")],
) -> None:
    """Draw a report again from its stored results."""
    from accum_bench.output.terminal import print_report

    print_report(redraw(folder), folder)


def redraw(folder: Path) -> Report:
    from accum_bench.results import store

    page = _PAGES.get(store.first_line(folder)["kind"], _PAGES["run"])
    return import_module(page).write_report(folder)
