"""The options of accum-bench peers."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import Names, Numbers, option


def peers(
    out: Annotated[
        Path | None, option("DIR", "A new or empty folder. Left out: results/peers-DATE-TIME.")
    ] = None,
    model: Annotated[
        str | None, option("SOURCE", "small, 135m, or as for run. Left out: small.")
    ] = None,
    tokenizer: Annotated[str | None, option("SOURCE", "As for run.")] = None,
    data: Annotated[str | None, option("FILE", "As for run.")] = None,
    entrant: Annotated[Names, option("NAME", "Only these; can be repeated.")] = None,
    micro_batch: Annotated[
        Numbers, option("ROWS", "The limit for all, then other sizes to try. Left out: 4, 2, 8.")
    ] = None,
    batch: Annotated[int | None, option("ROWS", "Rows in a step. Left out: 32.")] = None,
    max_length: Annotated[int | None, option("TOKENS", "Left out: 256.")] = None,
    precision: Annotated[str | None, option("NAME", "fp32 or bf16. Left out: fp32.")] = None,
    device: Annotated[str, option("NAME", "auto, cpu or cuda.")] = "auto",
    steps: Annotated[int | None, option("N", "Steps in the timed epoch. Left out: 2.")] = None,
    repeats: Annotated[int | None, option("N", "Rounds. Left out: 4.")] = None,
    timeout: Annotated[float | None, option("SECONDS", "The limit for one turn.")] = None,
) -> None:
    """Time Trainer, TRL, Accelerate and Lightning beside our strategies, each with its verdict."""
    from accum_bench.cli.peers import race_peers

    options = {
        "model": model,
        "tokenizer": tokenizer,
        "data": data,
        "micro_batch": micro_batch,
        "batch": batch,
        "max_length": max_length,
        "precision": precision,
        "steps": steps,
        "repeats": repeats,
        "timeout": timeout,
    }
    overrides = {name: value for name, value in options.items() if value not in (None, [])}
    out = out or Path("results", datetime.now().strftime("peers-%Y-%m-%d-%H%M%S"))
    raise typer.Exit(race_peers(overrides, entrant or [], device, out))
