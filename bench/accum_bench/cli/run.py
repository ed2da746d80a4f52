"""The options of accum-bench run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from accum_bench.cli.options import (
    CompletionColumn,
    LabelColumn,
    MessagesColumn,
    Names,
    Numbers,
    PromptColumns,
    Resume,
    TextColumn,
    columns,
    option,
)
from accum_bench.errors import InputError
from accum_bench.process.rendezvous import Rendezvous
from accum_bench.run.plan.sizes import bytes_in

EXAMPLE = "Example: accum-bench run --strategy naive --strategy tuned --micro-batch 4 --ranks 1"


def _of_torchrun(
    name: str, metavar: str, text: str = "As for torchrun."
) -> typer.models.OptionInfo:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*spellings, metavar=metavar, help=text, show_default=False)


def _only(name: str, values: list[Any] | None) -> Any:
    if values and len(set(values)) > 1:
        raise InputError(f"{name} cannot be swept. Make one run for each value.")
    return values[0] if values else None


def run(
    suite: Annotated[
        str | None,
        typer.Argument(
            metavar="[SUITE]", help="default, gpu or a TOML file. Left out: the one that fits."
        ),
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "A new or empty folder. Left out: one under results/.")
    ] = None,
    resume: Resume = False,
    strategy: Annotated[
        Names,
        option(
            "NAME",
            "naive, no_sync, loss_scaled, token_normalized, fused, tuned, grad_cached, undivided, "
            "full_batch or file.py:function.",
        ),
    ] = None,
    workload: Annotated[
        Names,
        option(
            "NAME",
            "ppo, ilql, class_weights, contrastive or file.py:function. Left out: a causal "
            "language model.",
        ),
    ] = None,
    micro_batch: Annotated[
        Numbers, option("ROWS", "Rows in a micro-batch; tuned gets ROWS × max-length tokens.")
    ] = None,
    batch: Annotated[Numbers, option("ROWS", "Rows in a step, over all ranks.")] = None,
    ranks: Annotated[Numbers, option("N", "Processes that torchrun starts, on all nodes.")] = None,
    parallel: Annotated[Names, option("NAME", "ddp, fsdp2 or hsdp.")] = None,
    sync: Annotated[
        Names, option("WHEN", "On the last micro-batch or on each. Left out: last; sharded, both.")
    ] = None,
    precision: Annotated[Names, option("NAME", "fp32, bf16 or fp16 (with a GradScaler).")] = None,
    device: Annotated[Names, option("NAME", "auto, cpu or cuda.")] = None,
    model: Annotated[
        Names,
        option(
            "NAME[:HEAD]",
            "A hub name or a folder; a config.json or a model type for random weights. HEAD is "
            "as for survey; left out, the config's.",
        ),
    ] = None,
    tokenizer: Annotated[
        Names,
        option("SOURCE", "A hub name or a folder. Left out: the model's, or a built-in one."),
    ] = None,
    data: Annotated[
        Names, option("FILE", "See accum-bench data. Left out: Python's docstrings.")
    ] = None,
    prompt_column: PromptColumns = None,
    completion_column: CompletionColumn = None,
    text_column: TextColumn = None,
    messages_column: MessagesColumn = None,
    label_column: LabelColumn = None,
    max_length: Annotated[Numbers, option("TOKENS", "Longer rows are cut.")] = None,
    steps: Annotated[
        int | None, option("N", "Timed steps of each configuration in a launch.")
    ] = None,
    repeats: Annotated[
        int | None, option("N", "Fresh launches; intervals need at least 2.")
    ] = None,
    timeout: Annotated[
        float | None, option("SECONDS", "The limit for one step or check. Left out: 900.")
    ] = None,
    memory: Annotated[
        str | None, option("SIZE", "Recommend the fastest that fits in this, such as 24GiB.")
    ] = None,
    train: Annotated[
        int | None,
        option("STEPS", "Also train each configuration, and compare it with the full batch."),
    ] = None,
    optimizer: Annotated[
        Names, option("NAME", "For --train: adamw or sgd. Left out: adamw.")
    ] = None,
    learning_rate: Annotated[
        list[float] | None, option("RATE", "For --train. Left out: one that suits the optimizer.")
    ] = None,
    clip: Annotated[
        list[float] | None, option("NORM", "For --train: clip the gradient. Left out or 0: never.")
    ] = None,
    seeds: Annotated[int | None, option("N", "For --train: data seeds. Left out: 3.")] = None,
    held_out: Annotated[
        int | None, option("ROWS", "For --train: rows to take the loss on. Left out: 128.")
    ] = None,
    no_timing: Annotated[
        bool, typer.Option("--no-timing", help="Only verify, and train if asked to.")
    ] = False,
    metric_lines: Annotated[
        bool, typer.Option("--metric-lines", help="Also print name=value; for a tuner to read.")
    ] = False,
    time_anyway: Annotated[
        bool, typer.Option("--time-anyway", help="Also time what can get no verdict.")
    ] = False,
    nnodes: Annotated[int, _of_torchrun("nnodes", "N", "Run the command on each of N nodes.")] = 1,
    nproc_per_node: Annotated[
        int | None, _of_torchrun("nproc-per-node", "N", "Instead of --ranks.")
    ] = None,
    node_rank: Annotated[int | None, _of_torchrun("node-rank", "N", "0 writes the report.")] = None,
    master_addr: Annotated[str | None, _of_torchrun("master-addr", "HOST")] = None,
    master_port: Annotated[
        int | None, _of_torchrun("master-port", "PORT", "The next port is used too.")
    ] = None,
    rdzv_backend: Annotated[
        str | None, _of_torchrun("rdzv-backend", "NAME", "static or c10d.")
    ] = None,
    rdzv_endpoint: Annotated[str | None, _of_torchrun("rdzv-endpoint", "HOST:PORT")] = None,
    rdzv_id: Annotated[str | None, _of_torchrun("rdzv-id", "NAME")] = None,
    rdzv_conf: Annotated[str | None, _of_torchrun("rdzv-conf", "KEY=VALUE")] = None,
    local_addr: Annotated[str | None, _of_torchrun("local-addr", "HOST")] = None,
) -> None:
    """Verify and measure strategies under torchrun, and write a report.

    Options override the suite. Repeat one to sweep its values.
    """
    from accum_bench.output.folder import Output
    from accum_bench.run.command import RunOptions, run_suite

    if nproc_per_node is not None and ranks:
        raise InputError("Give --ranks or --nproc-per-node, not both.")
    given = {
        "strategy": strategy,
        "micro_batch": micro_batch,
        "batch": batch,
        "workload": workload,
        "ranks": ranks if nproc_per_node is None else nnodes * nproc_per_node,
        "sync": sync,
        "parallel": parallel,
        "precision": precision,
        "model": model,
        "tokenizer": tokenizer,
        "data": data,
        **columns(prompt_column, completion_column, text_column, messages_column, label_column),
        "max_length": max_length,
        "steps": steps,
        "repeats": repeats,
        "timeout": timeout,
        "train": train,
        "optimizer": _only("--optimizer", optimizer),
        "learning_rate": _only("--learning-rate", learning_rate),
        "clip": _only("--clip", clip),
        "seeds": seeds,
        "held_out": held_out,
    }
    overrides = {name: value for name, value in given.items() if value not in (None, [])}
    rendezvous = Rendezvous(
        nnodes=nnodes,
        node_rank=node_rank,
        master_addr=master_addr,
        master_port=master_port,
        rdzv_backend=rdzv_backend,
        rdzv_endpoint=rdzv_endpoint,
        rdzv_id=rdzv_id,
        rdzv_conf=rdzv_conf,
        local_addr=local_addr,
    )
    output = Output.chosen(out, resume)
    options = RunOptions(
        suite,
        overrides,
        device or ["auto"],
        output,
        metric_lines,
        rendezvous,
        times_anyway=time_anyway,
        times_nothing=no_timing,
        memory_limit=None if memory is None else bytes_in(memory),
    )
    raise typer.Exit(run_suite(options))
