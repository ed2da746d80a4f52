"""Draws the cases, and runs the trials, the commands and the footprints."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import get_args

import hypothesis

from accum_bench.process.machine import usable_cores
from accum_bench.process.rank_pool import RankPool
from accum_impls.verify._cases.case import Case, Scope
from accum_impls.verify._cases.generators import cases
from accum_impls.verify._precision import Precision
from studies.calibration.catalogue import CORRECT, CORRECT_THROUGH_CHECK, FAULTY, Specimen
from studies.calibration.footprint import measure_footprint
from studies.calibration.records import Command, Footprint, Trial
from studies.calibration.trials import run_trial

_SHARE_ON_RANKS = 0.04  # of the correct cases, on top of them
_SHARE_THROUGH_CHECK = 0.01  # likewise, for each of those specimens
_SHARE_FOR_A_SPECIMEN = 0.004


def draw(count: int, ranks: int) -> list[Case]:
    """Distinct cases, as `verify` draws them, in the four precisions by turns."""
    drawn: dict[Case, None] = {}

    @hypothesis.seed(ranks)
    @hypothesis.settings(
        max_examples=count + count // 2,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(Scope(ranks=ranks)))
    def collect(case: Case) -> None:
        drawn[case] = None

    collect()
    turns = zip(list(drawn)[:count], cycle(get_args(Precision)), strict=False)
    return [replace(case, precision=precision) for case, precision in turns]


def run_trials(correct_cases: int) -> Iterator[Trial]:
    each = max(1, round(correct_cases * _SHARE_FOR_A_SPECIMEN))
    pool = draw(correct_cases, ranks=1)
    through_check = max(1, round(correct_cases * _SHARE_THROUGH_CHECK))
    work = [
        *_chosen_work(FAULTY, pool, 1, each),
        *_chosen_work(CORRECT_THROUGH_CHECK, pool, 1, through_check),
        *_correct_work(pool),
    ]
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as processes:
        yield from processes.map(run_trial, *zip(*work, strict=True), chunksize=10)
    pool = draw(max(200, correct_cases // 5), ranks=2)
    correct = _correct_work(pool[: max(2, round(correct_cases * _SHARE_ON_RANKS))])
    with closing(RankPool(2, "cpu", timeout=120)) as ranks:
        for position, (name, case) in enumerate(correct):
            parallel = "ddp" if position < len(correct) / 2 else "fsdp2"
            yield ranks.run(run_trial, name, case, parallel)[0]
        for name, case in _chosen_work(FAULTY, pool, 2, each):
            yield ranks.run(run_trial, name, case)[0]


def run_commands() -> Iterator[Command]:
    yield _run_command(CORRECT[0], 1)
    for parallel in ("ddp", "fsdp2"):
        yield _run_command(CORRECT[0], 2, parallel)
    for specimen in FAULTY:
        if specimen.alter is None:
            yield _run_command(specimen, specimen.ranks)


def run_footprints() -> Iterator[Footprint]:
    for strategy, k in (("token_normalized", 2), ("token_normalized", 32), ("naive", 32)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield process.submit(measure_footprint, strategy, k).result()


def _correct_work(pool: list[Case]) -> list[tuple[str, Case]]:
    # A specimen takes four cases in a row, and so every precision.
    return [
        (CORRECT[position // 4 % len(CORRECT)].name, case) for position, case in enumerate(pool)
    ]


def _chosen_work(
    specimens: list[Specimen], pool: list[Case], ranks: int, each: int
) -> list[tuple[str, Case]]:
    """A hang costs a timeout and a launch, so those specimens only meet the whole command."""
    work = []
    for position, specimen in enumerate(specimens):
        if specimen.ranks == ranks and specimen.cause != "hang":
            showing = list(filter(specimen.shows_in, pool))
            start = position * each % max(1, len(showing) - each)
            turns = zip(showing[start : start + each], cycle(get_args(Precision)), strict=False)
            work += [(specimen.name, replace(case, precision=name)) for case, name in turns]
    return work


def _run_command(specimen: Specimen, ranks: int, parallel: str = "ddp") -> Command:
    with tempfile.TemporaryDirectory() as folder:
        answer_file = Path(folder, "answer.json")
        options = {
            "strategy": f"{specimen.strategy.__module__}:{specimen.name}",
            "ranks": ranks,
            "parallel": parallel,
            "json": answer_file,
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "accum_bench", "verify", *arguments], stdout=subprocess.DEVNULL
        )
        seconds = time.monotonic() - started
        answer = json.loads(answer_file.read_bytes()) if answer_file.exists() else {}
    return Command(
        specimen=specimen.name,
        true_cause=specimen.cause,
        ranks=ranks,
        parallel=parallel if ranks > 1 else "",
        verdict=answer.get("verdict", "no answer"),
        cause=answer.get("cause"),
        seconds=round(seconds, 1),
    )
