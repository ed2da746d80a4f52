"""accum-bench run."""

import shlex
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from accum_bench import machine, store
from accum_bench.errors import ExitStatus
from accum_bench.schema import Footer, Header
from accum_bench.suite import configurations, load_suite
from accum_bench.sweep import Sweep


def run_suite(
    suite_name: str | None,
    overrides: dict[str, Any],
    device_names: list[str],
    out: Path | None,
    metric_lines: bool = False,
) -> ExitStatus:
    started = time.monotonic()
    out = out or Path("results", datetime.now().strftime("%Y-%m-%d-%H%M%S"))
    store.require_unused(out)
    load_suite(suite_name or "default", overrides)  # a typo is answered before torch is imported

    from accum_bench.cli.display import ProgressDisplay, print_metric_lines, print_report
    from accum_bench.report import write_report
    from accum_bench.report.wording import describe_data, describe_model
    from accum_bench.workloads.prepare import prepare_workloads

    devices, gpus = machine.choose_devices(device_names)
    suite_name = suite_name or machine.fitting_suite(devices, gpus)
    suite = load_suite(suite_name, overrides)
    suites = {
        device: machine.fit_to_gpus(suite, gpus, set(overrides)) if device == "cuda" else suite
        for device in devices
    }
    display = ProgressDisplay()
    prepared = prepare_workloads(suite, display.say)
    header = Header(
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command=_command(),
        suite=Path(suite_name).name,
        steps=suite.steps,
        repeats=suite.repeats,
        environment=machine.describe(gpus),
        workloads=[each.workload for each in prepared],
        configurations=[
            configuration
            for each in prepared
            for device in devices
            for configuration in configurations(suites[device], each.workload.name, device)
        ],
    )
    store.create(out, header)
    for workload in header.workloads:
        display.say(f"Model: {describe_model(workload)}\nData: {describe_data(workload)}")
    display.say(
        f"Suite {header.suite} on {' and '.join(devices)}: "
        f"{len(header.configurations)} configurations, into {out}"
    )
    recipes = {each.workload.name: each.recipe for each in prepared}
    try:
        with display:
            Sweep(header, recipes, out, suite.timeout, display).run()
    except KeyboardInterrupt:
        again = shlex.join(["accum-bench", "report", str(out)])
        display.say(f"Interrupted. What was finished is stored; to draw it, run: {again}")
        return ExitStatus.INTERRUPTED
    store.append(out, Footer(seconds=round(time.monotonic() - started, 1)))
    report = write_report(out)
    print_report(report, out)
    if metric_lines:
        print_metric_lines(out)
    status, reason = report.outcome
    if reason:
        display.say(f"accum-bench: {reason}")
    return status


def _command() -> str:
    return shlex.join(["accum-bench", *sys.argv[1:]])
