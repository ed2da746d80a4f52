"""What the commands' options share."""

from pathlib import Path
from typing import Annotated

import typer


def option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Names = list[str] | None
Numbers = list[int] | None
Resume = Annotated[bool, typer.Option("--resume", help="Finish the run in --out.")]
PromptColumns = Annotated[
    Names, option("NAME", "A column of --data that is not supervised; can be repeated.")
]
CompletionColumn = Annotated[str | None, option("NAME", "The supervised column after it.")]
TextColumn = Annotated[
    str | None, option("NAME", "A column that is supervised whole, or that is classified.")
]
LabelColumn = Annotated[str | None, option("NAME", "The column of a classifier's labels.")]
MessagesColumn = Annotated[str | None, option("NAME", "A column that holds a chat.")]
JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the answer here.")
]


def columns(
    prompt: Names,
    completion: str | None,
    text: str | None,
    messages: str | None,
    label: str | None = None,
) -> dict[str, object]:
    """As the suite names them."""
    return {
        "prompt_column": prompt,
        "completion_column": completion,
        "text_column": text,
        "messages_column": messages,
        "label_column": label,
    }
