"""The command line. Heavy imports wait until a command runs, so that --help is quick."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.data import data
from accum_bench.cli.options import (
    CompletionColumn,
    JsonFile,
    MessagesColumn,
    Names,
    PromptColumns,
    TextColumn,
    columns,
    option,
)
from accum_bench.cli.peers import peers
from accum_bench.cli.run import run
from accum_bench.cli.survey import survey
from accum_bench.errors import refusing

app = typer.Typer(
    help="Does gradient accumulation equal the full batch, and what does it cost?",
    epilog="Example: accum-bench run --out results/first",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command(
    epilog="Example: accum-bench run --strategy naive --strategy tuned --micro-batch 4 --ranks 1"
)(run)
app.command(epilog="Example: accum-bench peers --data rows.jsonl --repeats 2")(peers)
app.command(epilog="Example: accum-bench survey --framework transformers --model bert")(survey)
app.command(epilog="Example: accum-bench data rows.csv --completion-column reply")(data)


@app.command(epilog="Example: accum-bench verify --strategy train.py:accumulate --ranks 2")
def verify(
    strategy: Annotated[
        str, option("NAME", "A built-in strategy, file.py:function or module:function.")
    ],
    ranks: Annotated[int, option("N", "Processes that torchrun starts. Left out: 1.")] = 1,
    parallel: Annotated[str, option("NAME", "ddp or fsdp2. Left out: ddp.")] = "ddp",
    precision: Annotated[
        Names, option("NAME", "fp32, bf16, fp16 or fp64; can be repeated. Left out: fp32.")
    ] = None,
    device: Annotated[str, option("NAME", "cpu, cuda or auto. Left out: cpu.")] = "cpu",
    several_terms: Annotated[
        bool, typer.Option("--several-terms", help="Also give it objectives with two terms.")
    ] = False,
    uneven_ranks: Annotated[
        bool, typer.Option("--uneven-ranks", help="Also give the ranks different k.")
    ] = False,
    examples: Annotated[
        int | None, option("N", "Generated cases. Left out: 50, or 25 on several ranks.")
    ] = None,
    seed: Annotated[int, option("N", "Another seed draws other cases. Left out: 0.")] = 0,
    replay: Annotated[str | None, option("CASE", "Run only this case, from a failure.")] = None,
    timeout: Annotated[
        float, option("SECONDS", "On several ranks, a longer case is a hang. Left out: 30.")
    ] = 30,
    json_file: JsonFile = None,
) -> None:
    """Check a strategy on generated cases. If it fails, say why."""
    from accum_bench.verify.command import Request, verify_strategy

    request = Request(
        strategy=strategy,
        ranks=ranks,
        parallel="fsdp2" if parallel == "fsdp" else parallel,
        precisions=precision or ["fp32"],
        device=device,
        several_terms=several_terms,
        uneven_ranks=uneven_ranks,
        examples=examples,
        seed=seed,
        replay=replay,
        timeout=timeout,
        json_file=json_file,
    )
    raise typer.Exit(verify_strategy(request))


@app.command(
    epilog="\b\nExample: accum-bench audit --batch 16 --micro-batch 4 -- \\\n"
    "    python train.py --bs {micro_batch} --ga {accum_steps}"
)
def audit(
    batch: Annotated[int, option("ROWS", "Rows in a step, over all ranks.")],
    micro_batch: Annotated[int, option("ROWS", "Rows in a micro-batch, on one rank.")],
    command: Annotated[
        Names,
        typer.Argument(
            metavar="-- CMD...",
            help="The training command, with {micro_batch}, {accum_steps} and perhaps {ranks}.",
        ),
    ] = None,
    ranks: Annotated[
        int | None, option("N", "Fills {ranks} in the accumulated run; the reference gets 1.")
    ] = None,
    steps: Annotated[
        int | None,
        option("N", "Compares just the first N steps. Left out: 3, and the epoch's last window."),
    ] = None,
    reference_micro_batch: Annotated[
        int | None, option("ROWS", "Splits the reference too, if the full batch does not fit.")
    ] = None,
    timeout: Annotated[float, option("SECONDS", "The limit for each run. Left out: 600.")] = 600,
    json_file: JsonFile = None,
) -> None:
    """Check an unmodified script. It is run as one full batch and as an accumulated one."""
    from accum_bench.audit.command import audit_script
    from accum_bench.audit.options import Request

    request = Request(
        command or [], batch, micro_batch, reference_micro_batch, ranks, steps, timeout
    )
    raise typer.Exit(audit_script(request, json_file))


@app.command(epilog="Example: accum-bench plan --batch 61 --memory 200MiB")
def plan(
    batch: Annotated[int, option("ROWS", "Rows in a step, on one device.")],
    memory: Annotated[str, option("SIZE", "What a step may take, such as 24GiB.")],
    suite: Annotated[
        str | None, typer.Argument(metavar="[SUITE]", help="Sets the built-in model, as for run.")
    ] = None,
    workload: Annotated[str | None, option("NAME", "As for run.")] = None,
    strategy: Annotated[
        str | None, option("NAME", "As for run. Left out: token_normalized or grad_cached.")
    ] = None,
    model: Annotated[str | None, option("SOURCE", "As for run.")] = None,
    tokenizer: Annotated[str | None, option("SOURCE", "As for run.")] = None,
    data: Annotated[str | None, option("FILE", "As for run.")] = None,
    prompt_column: PromptColumns = None,
    completion_column: CompletionColumn = None,
    text_column: TextColumn = None,
    messages_column: MessagesColumn = None,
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
        "workload": workload,
        "strategy": strategy,
        "model": model,
        "tokenizer": tokenizer,
        "data": data,
        **columns(prompt_column, completion_column, text_column, messages_column),
        "max_length": max_length,
        "precision": precision,
        "steps": steps,
        "repeats": repeats,
        "timeout": timeout,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    raise typer.Exit(plan_split(suite, overrides, memory, device, json_file))


@app.command(epilog="Example: accum-bench report reports/cpu")
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with results.jsonl.")],
) -> None:
    """Draw a report again from its stored results."""
    from accum_bench.cli.report import redraw
    from accum_bench.output.terminal import print_report

    print_report(redraw(folder), folder)


@app.command(epilog="Example: accum-bench compare results/main results/branch")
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


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale has no × or ÷
    with refusing("accum-bench"):
        if "--resume" in sys.argv and sys.argv[1] in ("run", "peers", "survey"):
            from accum_bench.output.folder import with_stored_options

            sys.argv[1:] = with_stored_options(sys.argv[1:])
        app(prog_name="accum-bench")
