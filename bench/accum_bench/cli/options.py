"""What the commands' options share."""

from pathlib import Path
from typing import Annotated

import typer


def option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Names = list[str] | None
Numbers = list[int] | None
JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the answer here.")
]
