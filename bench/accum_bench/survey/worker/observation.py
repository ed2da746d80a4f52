"""Runs a framework, and gathers what every rank saw."""

import copy
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accum_bench.frameworks.harness import RANKS, Batch, Run, Witness
from accum_impls.bench_api import quote

Driver = Callable[..., Batch]
Window = list[list[list[int]]]  # for each rank and micro-batch, the numbers of its rows


class FrameworkError(Exception):
    """All ranks raise it together, so they can go on to the next cell."""

    is_a_refusal = False  # by make_exact


@dataclass(frozen=True)
class Observation:
    steps: list[Window]
    left_over: Window  # what went through the model after the last step
    gradients: list[Batch]  # each rank's at the judged step; none if it never came


def rows_in(*windows: Window) -> Counter[int]:
    return Counter(row for window in windows for rank in window for piece in rank for row in piece)


def observe(
    driver: Driver, model: Any, rows: list[Batch], judged_step: int, **sizes: Any
) -> Observation:
    model = copy.deepcopy(model)
    witness = Witness(model, judged_step)
    own: Any
    try:
        weights = driver(Run(model, witness, rows, **sizes))
        own = [[_numbers(each, rows) for each in window] for window in witness.windows], weights
    except Exception as error:
        own, frames = FrameworkError(quote(error)), traceback.extract_tb(error.__traceback__)
        if type(error) is ValueError and "_trainers" in Path(frames[-1].filename).parts:
            own = FrameworkError(error.args[0])
            own.is_a_refusal = True
    gathered = [own] * RANKS
    if RANKS > 1:
        dist.all_gather_object(gathered, own, group=side_group())
    if errors := [each for each in gathered if isinstance(each, FrameworkError)]:
        raise errors[0]
    *steps, left_over = map(list, zip(*(each[0] for each in gathered), strict=True))
    gradients = [each[1] for each in gathered] if 0 < judged_step <= len(steps) else []
    return Observation(steps, left_over, gradients)


@cache
def side_group() -> Any:
    """Apart from the framework's own, in which a rank may be stuck when the other has raised."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=60))


def _numbers(inputs: Tensor, rows: list[Batch]) -> list[int]:
    known = [next(iter(row.values())) for row in rows]
    return [[torch.equal(each, row) for row in known].index(True) for each in inputs]
