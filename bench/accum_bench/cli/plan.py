"""The options of accum-bench plan."""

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

EXAMPLE = "Example: accum-bench plan --batch 61 --memory 200MiB"


def plan(
    batch: Annotated[int, option("ROWS", "Rows in a step, over all ranks.")],
    memory: Annotated[
        str | None,
        option(
            "SIZE",
            "What a step may take on each rank, such as 24GiB. Left out: the card's, or on a CPU "
            "half of what is free.",
        ),
    ] = None,
    ranks: Annotated[
        int, option("N", "Processes that share the batch under DDP. Left out: 1.")
    ] = 1,
    suite: Annotated[
        str | None, typer.Argument(metavar="[SUITE]", help="Sets the built-in model, as for run.")
    ] = None,
    workload: Annotated[str | None, option("NAME", "As for run.")] = None,
    strategy: Annotated[
        str | None, option("NAME", "As for run. Left out: token_normalized or grad_cached.")
    ] = None,
    model: Annotated[str | None, option("NAME[:HEAD]", "As for run.")] = None,
    tokenizer: Annotated[str | None, option("SOURCE", "As for run.")] = None,
    data: Annotated[str | None, option("FILE", "As for run.")] = None,
    prompt_column: PromptColumns = None,
    completion_column: CompletionColumn = None,
    text_column: TextColumn = None,
    messages_column: MessagesColumn = None,
    label_column: LabelColumn = None,
    max_length: Annotated[int | None, option("TOKENS", "Longer rows are cut.")] = None,
    precision: Annotated[str | None, option("NAME", "fp32, bf16 or fp16.")] = None,
    device: Annotated[str, option("NAME", "auto, cpu or cuda.")] = "auto",
    steps: Annotated[int | None, option("N", "Timed steps in a launch. Left out: 2.")] = None,
    repeats: Annotated[int | None, option("N", "Timed launches. Left out: 3.")] = None,
    timeout: Annotated[float | None, option("SECONDS", "The limit for one step.")] = None,
    json_file: JsonFile = None,
) -> None:
    """Find the fastest exact split of a batch that fits in memory."""
    from accum_bench.run.plan.command import plan_split

    options = {
        "batch": batch,
        "ranks": ranks,
        "workload": workload,
        "strategy": strategy,
        "model": model,
        "tokenizer": tokenizer,
        "data": data,
        **columns(prompt_column, completion_column, text_column, messages_column, label_column),
        "max_length": max_length,
        "precision": precision,
        "steps": steps,
        "repeats": repeats,
        "timeout": timeout,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    raise typer.Exit(plan_split(suite, overrides, memory, device, json_file))
