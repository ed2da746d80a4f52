"""The options of accum-bench data."""

from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import (
    CompletionColumn,
    JsonFile,
    LabelColumn,
    MessagesColumn,
    PromptColumns,
    TextColumn,
    columns,
    option,
)

EXAMPLE = "Example: accum-bench data rows.csv --completion-column reply"


def data(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet, Arrow, text or a folder."
        ),
    ],
    tokenizer: Annotated[
        str | None, option("SOURCE", "A hub name or a folder. Left out: a built-in one.")
    ] = None,
    head: Annotated[
        str,
        option(
            "NAME",
            "sequence-classification, token-classification, masked-lm or seq2seq-lm. Left out: "
            "causal-lm.",
        ),
    ] = "causal-lm",
    prompt_column: PromptColumns = None,
    completion_column: CompletionColumn = None,
    text_column: TextColumn = None,
    messages_column: MessagesColumn = None,
    label_column: LabelColumn = None,
    max_length: Annotated[
        int | None, option("TOKENS", "Longer rows are cut. Left out: none is.")
    ] = None,
    batch: Annotated[int, option("ROWS", "Rows in a step. Left out: 32.")] = 32,
    micro_batch: Annotated[int, option("ROWS", "Rows in a micro-batch. Left out: 4.")] = 4,
    json_file: JsonFile = None,
) -> None:
    """Show how a data file is read, its padding and naive's weights."""
    from accum_bench.data_summary.command import describe_file

    options = {
        "tokenizer": tokenizer,
        **columns(prompt_column, completion_column, text_column, messages_column, label_column),
        "max_length": max_length,
        "batch": batch,
        "micro_batch": micro_batch,
    }
    overrides = {name: value for name, value in options.items() if value not in (None, [])}
    describe_file(file.expanduser(), overrides, json_file, head)
