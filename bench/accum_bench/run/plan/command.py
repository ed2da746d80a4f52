"""accum-bench plan."""

import tempfile
from pathlib import Path
from typing import Any

from accum_bench.catalogue import FULL_BATCH, GRAD_CACHED, TUNED, is_users_own
from accum_bench.errors import ExitStatus, InputError
from accum_bench.output.json_file import require_writable, write_json
from accum_bench.output.terminal import say
from accum_bench.process import machine
from accum_bench.results.schema import Workload
from accum_bench.run.configurations import require_takes
from accum_bench.run.plan import sizes
from accum_bench.run.plan.measurements import LaunchFailedError, Measurer
from accum_bench.run.plan.memory_limit import default_limit
from accum_bench.suites.hardware import fit_to_gpus, fitting_suite
from accum_bench.suites.suite import Suite, load_suite

_MIB = 2**20
_ROWS_DRAWN = 2000  # the longest sets the memory, so a few windows' rows would not do
_EFFORT = {"steps": 2, "repeats": 3}


def plan_split(
    suite_name: str | None,
    overrides: dict[str, Any],
    memory: str | None,
    device_name: str,
    json_file: Path | None,
) -> ExitStatus:
    budget, overrides = (
        None if memory is None else sizes.bytes_in(memory),
        _EFFORT | {"ranks": 1} | overrides,
    )
    require_writable(json_file)
    load_suite(suite_name or "default", overrides)  # a typo is answered before torch is imported
    if overrides["batch"] < (ranks := overrides["ranks"]):
        raise InputError(f"--batch counts all ranks, so {ranks} ranks need at least {ranks} rows.")

    if (strategy := overrides.get("strategy")) in (TUNED, FULL_BATCH):
        raise InputError(
            f"{strategy} has no size in rows to plan. Measure it with accum-bench run."
        )

    from accum_bench.report.phrases import describe_data, describe_model
    from accum_bench.user_code.loader import load_own_strategy
    from accum_bench.workloads.prepare import prepare_workloads
    from accum_bench.workloads.provenance import sources_of

    if strategy and is_users_own(strategy):
        load_own_strategy(strategy)
    devices, gpus = machine.choose_devices([device_name])
    suite = load_suite(suite_name or fitting_suite(devices, gpus), overrides)
    suite = fit_to_gpus(suite, gpus, set(overrides)) if gpus else suite
    if budget is None:
        budget, origin = default_limit(gpus, ranks)
        say(f"Memory: {budget / _MIB:,.0f} MiB a rank, which is {origin}")
    windows = max(suite.steps, -(-_ROWS_DRAWN // suite.sweep.batch[0]))
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
        sweep = suite.sweep.model_copy(update={"strategy": []})  # a plan has its own
        longer = suite.model_copy(update={"steps": windows, "sweep": sweep})
        prepared, *others = prepare_workloads(longer, Path(folder), say)
        if others or len(suite.sweep.precision) > 1:
            raise InputError("A plan is for one model, data file, length and precision.")
        workload, (batch,), (precision,) = (
            prepared.workload,
            suite.sweep.batch,
            suite.sweep.precision,
        )
        say(f"Model: {describe_model(workload)}\nData: {describe_data(workload)}")
        strategy = strategy or (
            GRAD_CACHED if workload.loss == "whole_batch" else "token_normalized"
        )
        require_takes(strategy, [workload])
        sources = sources_of({workload.name: prepared.recipe})
        measurer = Measurer(
            prepared.recipe, strategy, batch, devices[0], precision, suite.timeout, sources, ranks
        )
        try:
            return _plan(measurer, workload, suite, windows, budget, json_file)
        except LaunchFailedError as error:
            say(f"accum-bench: {error}")
            return ExitStatus.LAUNCH_FAILED
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED


def _plan(
    measurer: Measurer,
    workload: Workload,
    suite: Suite,
    windows: int,
    budget: int,
    json_file: Path | None,
) -> ExitStatus:
    from accum_bench.results.statistics import estimate, speed_up
    from accum_bench.run.plan.answer import Answer
    from accum_bench.run.plan.exactness import find_exactness
    from accum_bench.run.plan.frameworks import framework_lines

    batch, share, name = measurer.batch, measurer.share, measurer.strategy
    counts = {row for window in range(windows) for row in measurer.recipe.counts(batch, window)}
    say(f"Checking in float64 which splits are exact with {name}")
    exact = find_exactness(measurer, windows, len(counts) == 1)
    if exact.splits == "unknown":
        say(
            f"accum-bench: The check in float64 gave no answer: {exact.reason.rstrip('.')}. "
            "No split is known to be exact, so there is no plan. Mend that cause and plan again."
        )
        return ExitStatus.INCONCLUSIVE
    if exact.splits == "none":
        say(f"accum-bench: {exact.reason}, so there is no plan. Try accum-bench verify.")
        return ExitStatus.CHECK_FAILED
    allowed = [each for each in sizes.candidates(share) if exact.allows(share, each)]
    if batch % measurer.ranks:
        if is_users_own(name):  # it could hang if the ranks' k differ
            allowed = [each for each in allowed if (share - 1) % each]
        if exact.splits != "any" or not allowed:
            cause = exact.reason or f"{name} needs as many micro-batches on each rank"
            raise InputError(f"{cause}. Choose a batch that {measurer.ranks} ranks divide.")
    is_text = workload.loss == "causal_lm" or workload.head
    length = f" of {max(workload.lengths)} tokens" if is_text else ""
    say(f"Measuring memory with the largest rows{length}")
    peaks = measurer.peaks(allowed, budget)
    if not (fitting := [size for size, peak in peaks.items() if peak <= budget]):
        needs = f"needs {min(peaks.values()) / _MIB:,.1f} MiB" if peaks else "runs out of memory"
        what = f"A single row{length} does not fit in {budget / _MIB:,.1f} MiB: its step"
        if exact.splits == "whole":
            what = f"{exact.reason}. The full batch"
        raise InputError(f"{what} {needs}, with the weights and AdamW's state.")
    timed = fitting if exact.splits == "whole" else sizes.worth_timing(fitting, share)
    launches = []
    for repeat in range(suite.repeats):
        say(f"Timing {repeat + 1}/{suite.repeats}: micro-batches of {', '.join(map(str, timed))}")
        launches.append(measurer.seconds(timed, suite.steps))
    seconds = {size: dict(enumerate(each[size] for each in launches)) for size in timed}
    step_ms = {size: estimate([1000 * s for s in each.values()]) for size, each in seconds.items()}
    best, *slower = sorted(timed, key=lambda size: step_ms[size].value)
    ties = [size for size in slower if not speed_up(seconds[best], seconds[size]).low > 1]
    answer = Answer(measurer, workload, exact, budget, peaks, step_ms, best, ties)
    even, frameworks = None, []
    if batch % measurer.ranks == 0:
        even = next(size for size in (best, *slower) if share % size == 0)
        say(f"Checking the frameworks' settings for {share // even} × {even} in float64")
        frameworks = list(framework_lines(measurer, windows, even, share in fitting))
    print("\n".join([*answer.lines(), *answer.for_frameworks(even, frameworks)]))
    write_json(json_file, answer.fields())
    return ExitStatus.DONE
