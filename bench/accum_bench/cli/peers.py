"""The options of accum-bench peers."""

from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import (
    CompletionColumn,
    MessagesColumn,
    Names,
    Numbers,
    PromptColumns,
    Resume,
    TextColumn,
    columns,
    option,
)

EXAMPLE = "Example: accum-bench peers --data rows.jsonl --repeats 2"


def peers(
    out: Annotated[
        Path | None, option("DIR", "A new or empty folder. Left out: one under results/.")
    ] = None,
    resume: Resume = False,
    model: Annotated[
        str | None, option("SOURCE", "small, 135m, 1b, or as for run. Left out: small.")
    ] = None,
    tokenizer: Annotated[str | None, option("SOURCE", "As for run.")] = None,
    data: Annotated[str | None, option("FILE", "As for run.")] = None,
    entrant: Annotated[Names, option("NAME", "Only these; can be repeated.")] = None,
    micro_batch: Annotated[
        Numbers, option("ROWS", "The limit for all, then other sizes to try. Left out: 4, 2, 8.")
    ] = None,
    batch: Annotated[int | None, option("ROWS", "Rows in a step. Left out: 32.")] = None,
    prompt_column: PromptColumns = None,
    completion_column: CompletionColumn = None,
    text_column: TextColumn = None,
    messages_column: MessagesColumn = None,
    max_length: Annotated[int | None, option("TOKENS", "Left out: 256.")] = None,
    precision: Annotated[str | None, option("NAME", "fp32 or bf16. Left out: fp32.")] = None,
    device: Annotated[str, option("NAME", "auto, cpu or cuda.")] = "auto",
    steps: Annotated[int | None, option("N", "Steps in the timed epoch. Left out: 2.")] = None,
    repeats: Annotated[int | None, option("N", "Rounds. Left out: 4.")] = None,
    timeout: Annotated[float | None, option("SECONDS", "The limit for one turn.")] = None,
) -> None:
    """Time Trainer, TRL, Accelerate and Lightning beside ours."""
    from accum_bench.output.folder import Output
    from accum_bench.peers.command import compare_peers

    options = {
        "model": model,
        "tokenizer": tokenizer,
        "data": data,
        **columns(prompt_column, completion_column, text_column, messages_column),
        "micro_batch": micro_batch,
        "batch": batch,
        "max_length": max_length,
        "precision": precision,
        "steps": steps,
        "repeats": repeats,
        "timeout": timeout,
    }
    overrides = {name: value for name, value in options.items() if value not in (None, [])}
    output = Output.chosen(out, resume, "peers-")
    raise typer.Exit(compare_peers(overrides, entrant or [], device, output))
