"""The options of accum-bench verify."""

from typing import Annotated

import typer

from accum_bench.cli.options import (
    JsonFile,
    Names,
    option,
)

EXAMPLE = "Example: accum-bench verify --strategy train.py:accumulate --ranks 2"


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
    from accum_bench.verify.command import VerifyOptions, verify_strategy

    options = VerifyOptions(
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
    raise typer.Exit(verify_strategy(options))
