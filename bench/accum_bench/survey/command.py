"""accum-bench survey."""

import time
from functools import partial

from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.folder import Output, stamp
from accum_bench.results import store
from accum_bench.results.schema import Footer
from accum_bench.survey import options, records


def survey_frameworks(request: options.Request, output: Output, timeout: float) -> ExitStatus:
    started = time.monotonic()
    if not timeout > 0:
        raise InputError("--timeout must be above 0.")
    output.require_usable()
    header, pythons = options.plan(request, stamp())
    sources = options.sources_of(header, pythons)
    header = header.model_copy(update={"sources": sources.all})

    from accum_bench.output.terminal import ProgressDisplay, print_report
    from accum_bench.survey.page import further_files, write_report
    from accum_bench.survey.runner import run_survey

    output.begin(header, further_files(header))
    out, display = output.folder, ProgressDisplay()
    with display:
        work = partial(run_survey, records.load(out), pythons, out, timeout, display, sources)
        if stopped := output.fill(work, display.say):
            return stopped
    store.append(out, Footer(seconds=round(time.monotonic() - started, 1)))
    report = write_report(out)
    print_report(report, out)
    status, reason = report.outcome
    if reason:
        display.say(f"accum-bench: {reason}")
    return status
