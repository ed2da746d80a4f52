"""accum-bench run."""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accum_bench.catalogue import is_users_own
from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.folder import Output, stamp
from accum_bench.output.terminal import ProgressDisplay, print_metric_lines, say
from accum_bench.process import machine
from accum_bench.process.nodes import NodeLostError, Nodes, joining
from accum_bench.process.rendezvous import Rendezvous
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.results import store
from accum_bench.results.schema import Header
from accum_bench.results.sources import Sources
from accum_bench.run.configurations import configurations_of
from accum_bench.run.multinode import MultiNode
from accum_bench.run.sweep import Sweep
from accum_bench.suites.hardware import at_real_size, fit_to_gpus, fitting_suite
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.recipe import Recipe


@dataclass(frozen=True)
class RunOptions:
    suite: str | None
    overrides: dict[str, Any]
    devices: list[str]
    output: Output
    metric_lines: bool = False
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    times_anyway: bool = False
    times_nothing: bool = False
    memory_limit: int | None = None


def run_suite(options: RunOptions) -> ExitStatus:
    started, count = time.monotonic(), options.rendezvous.nnodes
    # A typo is answered before torch is imported, and before any node waits.
    suite = load_suite(options.suite or "default", options.overrides)
    if "ranks" in options.overrides and max(suite.sweep.ranks) < count:
        raise InputError(f"--ranks counts all nodes, so {count} nodes need at least {count}.")
    if options.times_nothing and (options.times_anyway or options.memory_limit):
        other = "--time-anyway" if options.times_anyway else "--memory"
        raise InputError(f"{other} needs the measurements that --no-timing leaves out.")
    try:
        with (
            joining(options.rendezvous, max(suite.timeout, LEAST_SET_UP_S), say) as nodes,
            tempfile.TemporaryDirectory(prefix="accum-bench-") as folder,
        ):
            if nodes.is_first:
                options.output.require_usable()
            header, recipes, sources = _prepare(options, nodes, Path(folder))
            multinode = MultiNode(nodes, header)
            multinode.require_agreement()
            if not nodes.is_first:
                say("Following the first node, which writes the report")
                return multinode.follow(recipes)
            status = _lead(options, header, recipes, sources, multinode, suite.timeout, started)
            with suppress(NodeLostError):
                multinode.finish(status)
            return status
    except NodeLostError as error:
        say(f"accum-bench: {error}")
        return ExitStatus.LAUNCH_FAILED


def _prepare(
    options: RunOptions, nodes: Nodes, folder: Path
) -> tuple[Header, dict[str, Recipe], Sources]:
    from accum_bench.run.training import prepare_training
    from accum_bench.user_code.inputs import recorded
    from accum_bench.user_code.loader import load_own_strategy
    from accum_bench.workloads.prepare import prepare_workloads
    from accum_bench.workloads.provenance import sources_of

    devices, gpus = machine.choose_devices(options.devices)
    suite_name, overrides = options.suite or fitting_suite(devices, gpus), options.overrides
    suite = load_suite(suite_name, overrides)
    if nodes.count > 1 and "ranks" not in overrides:
        overrides = overrides | {"ranks": nodes.count * max(len(gpus), 1)}
        suite = load_suite(suite_name, overrides)
    real_size = at_real_size(suite, gpus)
    # On the GPU, if there is one.
    parts = [dict.fromkeys(devices, suite), *([{max(devices): real_size}] if real_size else [])]
    for suites in filter(lambda each: "cuda" in each, parts):
        suites["cuda"] = fit_to_gpus(suites["cuda"], gpus, set(overrides), nodes.count)
    with recorded(folder) as recorder:
        for name in filter(is_users_own, (name for each in suite.sweeps for name in each.strategy)):
            load_own_strategy(name)
        by_part = [prepare_workloads(each, folder, say) for each in (suite, real_size) if each]
        workloads = [[each.workload for each in part] for part in by_part]
        configurations = [
            each
            for suites, own in zip(parts, workloads, strict=True)
            for each in configurations_of(suites, own, nodes.count, "strategy" in overrides)
        ]
        training, more_rows = prepare_training(suite, workloads[0], configurations, folder)
    if options.times_nothing:
        configurations = [each.model_copy(update={"timed": False}) for each in configurations]
    prepared = [each for part in by_part for each in part]
    recipes = {each.workload.name: each.recipe for each in prepared} | more_rows
    sources = sources_of(recipes, recorder.take(Path.cwd()))
    header = Header(
        **stamp(),
        suite=Path(suite_name).name,
        steps=suite.steps,
        repeats=suite.repeats,
        nodes=nodes.count,
        environment=machine.describe(gpus),
        workloads=[each.workload for each in prepared],
        configurations=configurations,
        sources=sources.all,
        training=training,
        memory_limit=options.memory_limit,
    )
    return header, recipes, sources


def _lead(
    options: RunOptions,
    header: Header,
    recipes: dict[str, Recipe],
    sources: Sources,
    multinode: MultiNode,
    timeout: float,
    started: float,
) -> ExitStatus:
    from accum_bench.report.phrases import describe_data, describe_model, plural
    from accum_bench.run.report.page import write_report
    from accum_bench.run.report.plots import PLOT_FILES
    from accum_bench.run.report.training import describe_training

    out, display = options.output.folder, ProgressDisplay()
    options.output.begin(header, PLOT_FILES)
    for workload in header.workloads:
        say(f"Model: {describe_model(workload)}\nData: {describe_data(workload)}")
    devices = " and ".join(dict.fromkeys(each.device for each in header.configurations))
    size = plural(len(header.configurations), "configuration")
    say(f"Suite {header.suite} on {devices}: {size}, into {out}")
    for plan in header.training[:1]:
        trained = sum(len(each.configurations) for each in header.training)
        say(f"Training {trained} of them: {describe_training(plan)}")
    sweep = Sweep(
        store.load(out),
        recipes,
        out,
        timeout,
        display,
        multinode,
        sources,
        times_anyway=options.times_anyway,
    )
    try:
        if stopped := options.output.fill(sweep.run, display):
            return stopped
    except NodeLostError as error:
        say(f"{error} What was finished is stored. To go on, add --resume on the first node.")
        return ExitStatus.LAUNCH_FAILED
    status = options.output.finish(started, write_report)
    if options.metric_lines:
        print_metric_lines(out)
    return status
