"""accum-bench survey."""

import time
from functools import partial

from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.folder import Output, stamp
from accum_bench.output.terminal import ProgressDisplay
from accum_bench.survey import records
from accum_bench.survey.options import SurveyOptions, plan, sources_of


def survey_frameworks(options: SurveyOptions, output: Output, timeout: float) -> ExitStatus:
    started = time.monotonic()
    if not timeout > 0:
        raise InputError("--timeout must be above 0.")
    output.require_usable()
    header, pythons = plan(options, stamp())
    sources = sources_of(header, pythons)
    header = header.model_copy(update={"sources": sources.all})

    from accum_bench.survey.page import further_files, write_report
    from accum_bench.survey.runner import run_survey

    output.begin(header, further_files(header))
    out, display = output.folder, ProgressDisplay()
    work = partial(run_survey, records.load(out), pythons, out, timeout, display, sources)
    return output.fill(work, display) or output.finish(started, write_report)
