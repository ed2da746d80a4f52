"""What every study shares: its output folder, its command line and its page.

A study measures into raw files, and a function of its own makes a `Page` from those files alone.
"""

import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from accum_bench.errors import InputError, first_line
from accum_bench.report import own_files
from accum_bench.report.phrases import describe_hardware
from accum_bench.report.plots import Plot
from accum_bench.report.renderer import render
from accum_bench.results import store
from accum_bench.results.schema import Environment

Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
Redraw = Annotated[bool, typer.Option("--redraw", help="Only draw what --out holds.")]

_TEMPLATES = Path(__file__).with_name("templates")


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[object]]


Block = str | Heading | Table | Plot


class Page(NamedTuple):
    title: str
    blocks: Sequence[Block]
    command: str
    machine: str
    raw_files: Sequence[str]


Draw = Callable[[Path, Path], Page]  # from the raw files' folder, and a folder for its plots


def run_study(out: Path, measure: Callable[[], object], draw: Draw, redraw: bool) -> None:
    if not redraw:
        store.require_unused(out)
        out.mkdir(parents=True, exist_ok=True)
        measure()
    write_page(out, draw)
    print((out / "README.md").read_text("utf-8"))


def write_page(out: Path, draw: Draw) -> None:
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as name:
        draft = Path(name)
        try:
            page = draw(out, draft)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{out} holds no results of this study: {first_line(error)}"
            ) from error
        render(draft, {"page": page}, "study-", _TEMPLATES)
        own_files.write(out, {each.name: each.read_bytes() for each in sorted(draft.iterdir())})


def command_line() -> str:
    """As nox takes it. Each study has a session of its name."""
    study, *arguments = sys.argv[1:]
    return shlex.join(["nox", "-s", study, "--", *arguments])


def describe_machine(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    return f"{describe_hardware(environment)}; {versions}"
