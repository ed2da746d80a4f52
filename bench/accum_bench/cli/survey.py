"""The options of accum-bench survey."""

from pathlib import Path
from typing import Annotated

import typer

from accum_bench.cli.options import Names, Numbers, Resume, option

EXAMPLE = "Example: accum-bench survey --framework transformers --model bert"


def survey(
    out: Annotated[
        Path | None, option("DIR", "A new or empty folder. Left out: one under results/.")
    ] = None,
    resume: Resume = False,
    framework: Annotated[
        Names, option("NAME", "transformers, trl, accelerate, lightning, ignite or deepspeed.")
    ] = None,
    model: Annotated[
        Names, option("NAME[:HEAD]", "A model type such as bert, a hub name or a folder.")
    ] = None,
    all_models: Annotated[
        bool,
        typer.Option(
            "--all-models", help="All of transformers'; by default in Trainer, ragged, on 1 rank."
        ),
    ] = False,
    scenario: Annotated[Names, option("NAME", "equal, ragged, short_window or masked.")] = None,
    ranks: Annotated[Numbers, option("N", "1 or 2.")] = None,
    environment: Annotated[
        Names, option("FRAMEWORK=PYTHON", "Also survey a framework that another Python has.")
    ] = None,
    timeout: Annotated[float, option("SECONDS", "The limit for one cell. Left out: 120.")] = 120,
) -> None:
    """Check the installed frameworks' accumulation, on tiny models.

    Options narrow the survey, and can be repeated.
    """
    from accum_bench.output.folder import Output
    from accum_bench.survey.command import survey_frameworks
    from accum_bench.survey.options import SurveyOptions

    options = SurveyOptions(
        framework or [], model or [], all_models, scenario or [], ranks or [], environment or []
    )
    raise typer.Exit(survey_frameworks(options, Output.chosen(out, resume, "survey-"), timeout))
