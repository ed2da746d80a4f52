"""accum-bench plan."""

import sys
from pathlib import Path
from typing import Any

from accum_bench import machine
from accum_bench.cli.answer import require_writable, write_json
from accum_bench.errors import ExitStatus, InputError
from accum_bench.plan import sizes
from accum_bench.plan.frameworks import settings_for
from accum_bench.plan.measuring import Bench, LaunchFailedError
from accum_bench.suite import Suite, load_suite

_MIB = 2**20
_ROWS_DRAWN = 2000  # the longest sets the memory, so a few windows' rows would not do
_EFFORT = {"steps": 2, "repeats": 3}


def plan_split(
    suite_name: str | None,
    overrides: dict[str, Any],
    memory: str,
    device_name: str,
    json_file: Path | None,
) -> ExitStatus:
    budget, overrides = sizes.bytes_in(memory), _EFFORT | overrides | {"ranks": 1}
    require_writable(json_file)
    load_suite(suite_name or "default", overrides)  # a typo is answered before torch is imported

    from accum_bench.report.wording import describe_data, describe_model
    from accum_bench.workloads.prepare import prepare_workloads

    devices, gpus = machine.choose_devices([device_name])
    suite = load_suite(suite_name or machine.fitting_suite(devices, gpus), overrides)
    suite = machine.fit_to_gpus(suite, gpus, set(overrides)) if gpus else suite
    windows = max(suite.steps, -(-_ROWS_DRAWN // suite.sweep.batch[0]))
    prepared, *others = prepare_workloads(suite.model_copy(update={"steps": windows}), _say)
    if others or len(suite.sweep.precision) > 1:
        raise InputError("A plan is for one model, data file, length and precision.")
    _say(f"Model: {describe_model(prepared.workload)}\nData: {describe_data(prepared.workload)}")
    (batch,), (precision,) = suite.sweep.batch, suite.sweep.precision
    bench = Bench(prepared.recipe, batch, devices[0], precision, suite.timeout)
    try:
        return _plan(bench, suite, budget, json_file)
    except LaunchFailedError as error:
        _say(f"accum-bench: {error}")
        return ExitStatus.LAUNCH_FAILED
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED


def _plan(bench: Bench, suite: Suite, budget: int, json_file: Path | None) -> ExitStatus:
    from accum_bench.report.intervals import estimate, speed_up
    from accum_bench.report.wording import with_interval

    batch, longest = bench.batch, max(len(row.ids) for row in bench.recipe.rows)
    _say("Checking that the loss adds up over rows")
    adds_up = bench.adds_over_rows()
    _say(f"Measuring memory with rows of {longest} tokens")
    peaks = bench.peaks([batch] if adds_up is False else sizes.candidates(batch), budget)
    if not (fitting := [size for size, peak in peaks.items() if peak <= budget]):
        needs = f"needs {min(peaks.values()) / _MIB:,.1f} MiB" if peaks else "runs out of memory"
        what = (
            f"A single row of {longest} tokens does not fit in {budget / _MIB:,.1f} MiB: its step"
        )
        if adds_up is False:
            what = (
                "The model's loss does not add up over rows, so no split is exact. The full batch"
            )
        raise InputError(f"{what} {needs}, with the weights and AdamW's state.")
    timed = fitting if adds_up is False else sizes.worth_timing(fitting, batch)
    launches = []
    for repeat in range(suite.repeats):
        _say(f"Timing {repeat + 1}/{suite.repeats}: micro-batches of {', '.join(map(str, timed))}")
        launches.append(bench.seconds(timed, suite.steps))
    seconds = {size: dict(enumerate(each[size] for each in launches)) for size in timed}
    step_ms = {size: estimate([1000 * s for s in each.values()]) for size, each in seconds.items()}
    best, *slower = sorted(timed, key=lambda size: step_ms[size].value)
    even = next(size for size in (best, *slower) if batch % size == 0)
    has_equal_counts = len({row.targets for row in bench.recipe.rows}) == 1
    settings = settings_for(batch, best, even, has_equal_counts)

    print(f"{_in_words(batch, best)}, with a peak of {peaks[best] / _MIB:,.1f} MiB at most:\n")
    print(f"    token_normalized(model, split(batch, {best}), causal_lm())\n")
    print(f"  {'micro-batch':>11}  {'peak MiB':>9}  step, ms")
    for size, peak in peaks.items():
        time = with_interval(*step_ms[size]) if size in timed else ""
        print(
            f"  {size:>11}  {peak / _MIB:>9,.1f}  {'too large' if peak > budget else time}".rstrip()
        )
    if ties := [size for size in slower if not speed_up(seconds[best], seconds[size]).low > 1]:
        print(
            f"\nThere is no measurable difference to micro-batches of {', '.join(map(str, ties))}."
        )
    if adds_up is None:
        print(
            "\nThe check in float64 gave no answer. The split is exact if the loss adds over rows."
        )
    print("\n" + "\n".join(f"{name}: {text}." for name, text in settings.items()))
    answer = {
        "micro_batch_sizes": sizes.sizes_of(batch, best),
        "peak_mib": peaks[best] / _MIB,
        "step_ms": step_ms[best].value,
    }
    write_json(json_file, answer)
    return ExitStatus.DONE


def _in_words(batch: int, rows: int) -> str:
    full, rest = divmod(batch, rows)
    return f"Fastest exact split of {batch} rows: {full} × {rows}" + f" + {rest}" * bool(rest)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
