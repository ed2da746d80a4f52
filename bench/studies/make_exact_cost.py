"""What make_exact adds to a step's time in each framework."""

import copy
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from accum_bench.peers.drivers.epoch import Epoch
from accum_bench.process import machine
from accum_bench.results.schema import Environment
from accum_bench.results.statistics import estimate
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.recipe import TextRecipe
from accum_bench.workloads.runtime.text import TextWork
from accum_impls._trainers.accumulator import Accumulator
from studies.harness import Out, Page, Redraw, Table, command_line, describe_machine, run_study
from studies.overheads import SMALL

RESULTS_FILE = "results.json"
BATCH, MICRO_BATCH, LENGTH, STEPS = 8, 2, 64, 2
FRAMEWORKS = {
    "Trainer": "transformers",
    "SFTTrainer": "trl",
    "Accelerate": "accelerate",
    "Lightning": "lightning",
}


def step_times(framework: str, model: Any, recipe: TextRecipe, is_exact: bool) -> list[float]:
    """Of the first step, of the second, and of make_exact's own calls in the second."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    ends: list[float] = []
    optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    rows, device = recipe.rows[: BATCH * STEPS], torch.device("cpu")

    def begin() -> None:
        ends.append(time.perf_counter())

    epoch = Epoch(model, optimizer, rows, BATCH, MICRO_BATCH, LENGTH, "fp32", device, begin)
    calls: list[tuple[float, float]] = []
    with ExitStack() as stack:
        for name in ("add", "finish", "correct"):
            timed = _timed(getattr(Accumulator, name), calls)
            stack.enter_context(mock.patch.object(Accumulator, name, timed))
        import_module(f"accum_bench.peers.drivers.with_{framework}").train(epoch, exact=is_exact)
    own = sum(end - start for start, end in calls if start > ends[1])
    return [ends[1] - ends[0], ends[2] - ends[1], own]


def _timed(method: Callable[..., Any], calls: list[tuple[float, float]]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        start, result = time.perf_counter(), method(*args)
        calls.append((start, time.perf_counter()))
        return result

    return timed


def measure(out: Path, pairs: int) -> None:
    given = {"model": SMALL, "max_length": LENGTH}
    recipe = prepare_workloads(load_suite("peers", given), out, print)[0].recipe
    assert isinstance(recipe, TextRecipe)
    model, times = TextWork(recipe).build_model(), {}
    for title, framework in FRAMEWORKS.items():
        turn = partial(step_times, framework, copy.deepcopy(model), recipe)
        rounds = (
            {is_exact: turn(is_exact) for is_exact in (False, True)[:: (-1) ** pair]}
            for pair in range(1 + pairs)
        )
        times[title] = [[each[True], each[False]] for each in rounds][1:]  # the first warms up
    environment = machine.describe([]).model_dump()
    raw = {"command": command_line(), "environment": environment, "seconds": times}
    (out / RESULTS_FILE).write_text(json.dumps(raw) + "\n", encoding="utf-8")


def draw(out: Path, plots: Path) -> Page:
    raw = json.loads((out / RESULTS_FILE).read_bytes())

    def ratio(pairs: list[list[list[float]]], part: int) -> str:
        ratios = [exact[part] / plain[part] for exact, plain in pairs]
        return "{:.3f} ({:.3f}–{:.3f})".format(*estimate(ratios))

    def own_share(pairs: list[list[list[float]]]) -> str:
        return f"{sum(exact[2] for exact, _ in pairs) / sum(plain[1] for _, plain in pairs):.1%}"

    rows = [[name, ratio(e, 1), own_share(e), ratio(e, 0)] for name, e in raw["seconds"].items()]
    method = (
        f"The model is the small Llama of peers, in fp32 with AdamW. A step has {BATCH} "
        f"rows of up to {LENGTH} tokens in micro-batches of {MICRO_BATCH}. A framework trains for "
        f"{STEPS} steps with make_exact and without it, in turns. Brackets hold 95% intervals over "
        "those pairs. Its own calls read the loss, exchange the counts and scale the gradient. The "
        "first step also holds the check that rows do not interact."
    )
    return Page(
        "Step time with make_exact ÷ without it",
        [Table(["framework", "a step", "its own calls ÷ a step", "the first step"], rows), method],
        raw["command"],
        describe_machine(Environment(**raw["environment"])),
        [RESULTS_FILE],
    )


def main(out: Out = Path("results/make-exact"), pairs: int = 10, redraw: Redraw = False) -> None:
    """Time each framework's steps with make_exact and without it."""
    run_study(out, partial(measure, out, pairs), draw, redraw)
