"""The options of accum-bench audit."""

from typing import Annotated

import typer

from accum_bench.cli.options import (
    JsonFile,
    Names,
    option,
)

EXAMPLE = (
    "\b\nOne run:  accum-bench audit -- python train.py --config run.yaml\n"
    "Two runs: accum-bench audit --batch 16 --micro-batch 4 -- \\\n"
    "    python train.py --bs {micro_batch} --ga {accum_steps}"
)


def audit(
    command: Annotated[
        Names,
        typer.Argument(
            metavar="-- CMD...",
            help="The training command. For two runs, it has {micro_batch}, {accum_steps} and "
            "perhaps {ranks}.",
        ),
    ] = None,
    batch: Annotated[
        int | None, option("ROWS", "For two runs: rows in a step, over all ranks.")
    ] = None,
    micro_batch: Annotated[
        int | None, option("ROWS", "For two runs: rows in a micro-batch, on one rank.")
    ] = None,
    ranks: Annotated[
        int | None, option("N", "Fills {ranks} in the accumulated run; the reference gets 1.")
    ] = None,
    steps: Annotated[
        int | None,
        option("N", "Checks just the first N steps. Left out: 3, and the epoch's last window."),
    ] = None,
    reference_micro_batch: Annotated[
        int | None, option("ROWS", "Splits the reference too, if the full batch does not fit.")
    ] = None,
    timeout: Annotated[float, option("SECONDS", "The limit for each run. Left out: 600.")] = 600,
    json_file: JsonFile = None,
) -> None:
    """Check an unmodified script in one run, or against a second run on the full batch."""
    from accum_bench.audit.command import audit_script
    from accum_bench.audit.options import AuditOptions, require_positive

    require_positive("batch", batch)
    require_positive("micro_batch", micro_batch)
    options = AuditOptions(
        command or [], batch or 0, micro_batch or 0, reference_micro_batch, ranks, steps, timeout
    )
    raise typer.Exit(audit_script(options, json_file))
