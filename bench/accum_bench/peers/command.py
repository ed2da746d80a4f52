"""accum-bench peers."""

import importlib.util
import re
import tempfile
import time
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from accum_bench.errors import ExitStatus, InputError, unknown
from accum_bench.output.folder import Output, stamp
from accum_bench.output.terminal import ProgressDisplay
from accum_bench.peers.entrants import ENTRANTS, LEVERS, TUNED
from accum_bench.process import machine
from accum_bench.results import store
from accum_bench.results.schema import Configuration, Device, Header
from accum_bench.suites.suite import Suite, load_suite

_MODELS = ("small", "135m", "1b")


def compare_peers(
    overrides: dict[str, Any], entrants: list[str], device_name: str, output: Output
) -> ExitStatus:
    started, suite = time.monotonic(), _suite(overrides)
    _installed(entrants)  # a typo is answered before torch is imported
    output.require_usable()
    out = output.folder

    from accum_bench.peers.page import write_report
    from accum_bench.peers.plots import PLOT_FILES
    from accum_bench.peers.rounds import Rounds
    from accum_bench.report.phrases import describe_data, describe_model
    from accum_bench.workloads.prepare import prepare_workloads
    from accum_bench.workloads.provenance import sources_of
    from accum_bench.workloads.recipe import TextRecipe

    (device,), gpus = machine.choose_devices([device_name])
    entrants, display = _on(device, entrants), ProgressDisplay()
    frameworks = _installed(entrants)
    # A GPU warms up on an epoch of other rows.
    longer = suite.model_copy(update={"steps": suite.steps * (2 if device == "cuda" else 1)})
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
        (prepared,) = prepare_workloads(longer, Path(folder), display.say)
        workload, recipe = prepared.workload, prepared.recipe
        if not isinstance(recipe, TextRecipe):
            raise InputError(f"peers times causal language models, and this is {workload.head}.")
        sources = sources_of({workload.name: recipe}, packages=frameworks)
        environment = machine.describe(gpus[:1])
        header = Header(
            kind="peers",
            **stamp(),
            suite="peers",
            steps=suite.steps,
            repeats=suite.repeats,
            environment=environment.model_copy(
                update={"versions": environment.versions | frameworks}
            ),
            workloads=[workload],
            configurations=_configurations(suite, entrants, workload.name, device),
            sources=sources.all,
        )
        output.begin(header, PLOT_FILES)
        display.say(f"Model: {describe_model(workload)}\nData: {describe_data(workload)}")
        rounds = Rounds(store.load(out), recipe, out, Path(folder), suite.timeout, display, sources)
        if stopped := output.fill(rounds.run, display):
            return stopped
    return output.finish(started, write_report)


def _suite(overrides: dict[str, Any]) -> Suite:
    model = overrides.get("model", _MODELS[0])
    name = "peers-1b" if model.lower() == "1b" else "peers"
    if model.lower() in _MODELS:
        model = str(resources.files("accum_bench.peers") / "models" / f"{model.lower()}.json")
    suite = load_suite(name, overrides | {"model": model})
    (batch,), (limit, *others) = suite.sweep.batch, suite.sweep.micro_batch
    for size in [limit, *others] if "micro_batch" in overrides else [limit]:
        if batch % size:
            raise InputError(
                f"The frameworks need micro-batches of one size, and {size} does not divide "
                f"{batch}. Change --micro-batch or --batch."
            )
    if suite.sweep.precision == ["fp16"]:
        raise InputError("--precision is fp32 or bf16 here: in fp16 each would skip other steps.")
    return suite


def _on(device: Device, named: list[str]) -> list[str]:
    fitting = [name for name, each in ENTRANTS.items() if device == "cuda" or not each.needs_a_gpu]
    for name in named:
        if name not in fitting:
            raise InputError(
                f"The entrant {name} needs a GPU, since Liger's kernels are in Triton."
            )
    return list(dict.fromkeys(named or fitting))


def _installed(entrants: list[str]) -> dict[str, str]:
    """The versions of the frameworks that these entrants need."""
    for name in entrants:
        if name not in ENTRANTS:
            raise InputError(f"--entrant: {unknown('entrant', name, ENTRANTS)}")
    peers = [ENTRANTS[name].framework for name in entrants if name not in LEVERS]
    peers += [package for name in entrants for package in ENTRANTS[name].least_releases]
    for package in ("transformers", *peers):
        if importlib.util.find_spec(package) is None:
            extra = "liger" if package == "liger_kernel" else "frameworks"
            raise InputError(f'{package} is missing: run pip install "accum-bench[{extra}]".')
    for name in entrants:
        for package, least in ENTRANTS[name].least_releases.items():
            version = metadata.version(package)
            if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
                floor = f"{package}>={least[0]}.{least[1]}"
                raise InputError(
                    f"The entrant {name} needs {floor}, and this is {version}. Run pip install "
                    f'"{floor}", or choose others with --entrant.'
                )
    return {package: metadata.version(package) for package in peers}


def _configurations(
    suite: Suite, entrants: list[str], workload: str, device: Device
) -> list[Configuration]:
    (batch,), (precision,), sizes = (
        suite.sweep.batch,
        suite.sweep.precision,
        suite.sweep.micro_batch,
    )
    return [
        Configuration(
            workload=workload,
            device=device,
            precision=precision,
            batch=batch,
            ranks=1,
            parallel="none",
            strategy=name,
            micro_batch=size,
            timed=True,
        )
        for name in entrants
        for size in (sizes[:1] if name in LEVERS and name != TUNED else sizes)
        if batch % size == 0
    ]
