"""The options of accum-bench audit."""

from typing import Annotated

import typer

from accum_bench.cli.options import (
    JsonFile,
    Names,
    option,
)

EXAMPLE = (
    "\b\nExample: accum-bench audit --batch 16 --micro-batch 4 -- \\\n"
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
    from accum_bench.audit.options import AuditOptions

    options = AuditOptions(
        command or [], batch, micro_batch, reference_micro_batch, ranks, steps, timeout
    )
    raise typer.Exit(audit_script(options, json_file))
