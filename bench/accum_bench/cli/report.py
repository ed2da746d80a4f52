"""The options of accum-bench report."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import option
from accum_bench.errors import InputError
from accum_bench.report.answer import Report
from accum_bench.run.plan.sizes import bytes_in

EXAMPLE = "Example: accum-bench report reports/cpu"

_PAGES = {
    "run": "accum_bench.run.report.page",
    "peers": "accum_bench.peers.page",
    "survey": "accum_bench.survey.page",
}


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with results.jsonl.")],
    memory: Annotated[
        str | None, option("SIZE", "For a run: recommend what fits in this, such as 24GiB.")
    ] = None,
) -> None:
    """Draw a report again from its stored results."""
    from accum_bench.output.terminal import print_report

    print_report(redraw(folder, memory), folder)


def redraw(folder: Path, memory: str | None = None) -> Report:
    from accum_bench.results import store

    kind = store.first_line(folder)["kind"]
    if memory is not None and kind != "run":
        raise InputError(f"--memory is for the results of run, and {folder} holds those of {kind}.")
    limit = [] if memory is None else [bytes_in(memory)]
    return import_module(_PAGES.get(kind, _PAGES["run"])).write_report(folder, *limit)
