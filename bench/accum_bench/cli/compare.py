"""The options of accum-bench compare."""

from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import (
    option,
)

EXAMPLE = "Example: accum-bench compare results/main results/branch"


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A folder of run, peers or survey.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Another of the same command.")],
    threshold: Annotated[
        float, option("PERCENT", "A smaller slowdown or growth of memory passes. Left out: 10.")
    ] = 10,
) -> None:
    """Find worse verdicts, speed or memory. Exit with 1 on any, and with 3 if it cannot tell."""
    from accum_bench.compare.command import compare_folders

    raise typer.Exit(compare_folders(old, new, threshold))
