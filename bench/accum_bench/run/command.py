"""accum-bench run."""

import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accum_bench.catalogue import is_users_own
from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.folder import Output, stamp
from accum_bench.process import machine
from accum_bench.process.nodes import NodeLostError, Nodes, joining
from accum_bench.process.rendezvous import Rendezvous
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.results import store
from accum_bench.results.schema import Footer, Header
from accum_bench.results.sources import Sources
from accum_bench.run.configurations import line_up
from accum_bench.run.multinode import Convoy
from accum_bench.run.sweep import Sweep
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.recipe import Recipe


@dataclass(frozen=True)
class Request:
    suite: str | None
    overrides: dict[str, Any]
    devices: list[str]
    output: Output
    metric_lines: bool = False
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    times_anyway: bool = False


def run_suite(request: Request) -> ExitStatus:
    started, count = time.monotonic(), request.rendezvous.nnodes
    # A typo is answered before torch is imported, and before any node waits.
    suite = load_suite(request.suite or "default", request.overrides)
    if "ranks" in request.overrides and max(suite.sweep.ranks) < count:
        raise InputError(f"--ranks counts all nodes, so {count} nodes need at least {count}.")
    try:
        with (
            joining(request.rendezvous, max(suite.timeout, LEAST_SET_UP_S), _say) as nodes,
            tempfile.TemporaryDirectory(prefix="accum-bench-") as folder,
        ):
            if nodes.is_first:
                request.output.require_usable()
            header, recipes, sources = _prepare(request, nodes, Path(folder))
            convoy = Convoy(nodes, header)
            convoy.require_agreement()
            if not nodes.is_first:
                _say("Following the first node, which writes the report")
                return convoy.follow(recipes)
            status = _lead(request, header, recipes, sources, convoy, suite.timeout, started)
            with suppress(NodeLostError):
                convoy.finish(status)
            return status
    except NodeLostError as error:
        _say(f"accum-bench: {error}")
        return ExitStatus.LAUNCH_FAILED


def _prepare(
    request: Request, nodes: Nodes, folder: Path
) -> tuple[Header, dict[str, Recipe], Sources]:
    from accum_bench.user_code.inputs import recorded
    from accum_bench.user_code.loader import load_own_strategy
    from accum_bench.workloads.prepare import prepare_workloads
    from accum_bench.workloads.provenance import sources_of

    devices, gpus = machine.choose_devices(request.devices)
    suite_name, overrides = request.suite or machine.fitting_suite(devices, gpus), request.overrides
    suite = load_suite(suite_name, overrides)
    if nodes.count > 1 and "ranks" not in overrides:
        overrides = overrides | {"ranks": nodes.count * max(len(gpus), 1)}
        suite = load_suite(suite_name, overrides)
    suites = dict.fromkeys(devices, suite)
    if "cuda" in suites:
        suites["cuda"] = machine.fit_to_gpus(suite, gpus, set(overrides), nodes.count)
    with recorded(folder) as recorder:
        for name in filter(is_users_own, (name for each in suite.sweeps for name in each.strategy)):
            load_own_strategy(name)
        prepared = prepare_workloads(suite, folder, _say)
    recipes = {each.workload.name: each.recipe for each in prepared}
    sources = sources_of(recipes, recorder.take(Path.cwd()))
    workloads = [each.workload for each in prepared]
    header = Header(
        **stamp(),
        suite=Path(suite_name).name,
        steps=suite.steps,
        repeats=suite.repeats,
        nodes=nodes.count,
        environment=machine.describe(gpus),
        workloads=workloads,
        configurations=line_up(suites, workloads, nodes.count, "strategy" in overrides),
        sources=sources.all,
    )
    return header, recipes, sources


def _lead(
    request: Request,
    header: Header,
    recipes: dict[str, Recipe],
    sources: Sources,
    convoy: Convoy,
    timeout: float,
    started: float,
) -> ExitStatus:
    from accum_bench.output.terminal import ProgressDisplay, print_metric_lines, print_report
    from accum_bench.report import write_report
    from accum_bench.report.phrases import describe_data, describe_model, plural
    from accum_bench.run.report.plots import PLOT_FILES

    out, display = request.output.folder, ProgressDisplay()
    request.output.begin(header, PLOT_FILES)
    for workload in header.workloads:
        _say(f"Model: {describe_model(workload)}\nData: {describe_data(workload)}")
    devices = " and ".join(dict.fromkeys(each.device for each in header.configurations))
    size = plural(len(header.configurations), "configuration")
    _say(f"Suite {header.suite} on {devices}: {size}, into {out}")
    sweep = Sweep(
        store.load(out),
        recipes,
        out,
        timeout,
        display,
        convoy,
        sources,
        times_anyway=request.times_anyway,
    )
    try:
        with display:
            if stopped := request.output.fill(sweep.run, display.say):
                return stopped
    except NodeLostError as error:
        _say(f"{error} What was finished is stored. To go on, add --resume on the first node.")
        return ExitStatus.LAUNCH_FAILED
    store.append(out, Footer(seconds=round(time.monotonic() - started, 1)))
    report = write_report(out)
    print_report(report, out)
    if request.metric_lines:
        print_metric_lines(out)
    status, reason = report.outcome
    if reason:
        _say(f"accum-bench: {reason}")
    return status


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
