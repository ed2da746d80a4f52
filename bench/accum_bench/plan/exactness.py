"""Which splits a strategy is exact on, from a few rows in float64."""

from dataclasses import dataclass
from typing import Literal

from accum_bench.catalogue import entry_of
from accum_bench.job import Task
from accum_bench.plan.measuring import Bench, LaunchFailedError
from accum_bench.schema import LogicCheck, OracleNote, Record
from accum_bench.workloads.recipe import most_ragged_window
from accum_impls.verify.policy import EXACT_IN_FLOAT64

_WHOLE, _EVEN, _UNEVEN = _SHAPES = [(4, 4), (4, 2), (5, 2)]  # batch and micro-batch


@dataclass(frozen=True)
class Exactness:
    splits: Literal["any", "even", "whole", "none", "unknown"]
    reason: str = ""

    def allows(self, batch: int, rows: int) -> bool:
        return {"even": batch % rows == 0, "whole": batch == rows}.get(self.splits, True)


def find_exactness(bench: Bench, windows: int, has_equal_counts: bool) -> Exactness:
    notes, errors = _check(bench, windows)
    if not errors or not all(note.repeatable for note in notes):
        return Exactness("unknown", "The check in float64 gave no answer")
    whole, even, uneven = (errors.get(shape, 1) <= EXACT_IN_FLOAT64 for shape in _SHAPES)
    name = bench.strategy
    if not whole:
        return Exactness("none", f"{name} is off by {errors[_WHOLE]:.2g} even without a split")
    if not all(note.adds_over_rows for note in notes):
        return Exactness("whole", "The loss does not add up over rows, so no split is exact")
    # The few rows may be alike by chance.
    if has_equal_counts or not entry_of(name).needs_equal_counts:
        if even and uneven:
            return Exactness("any")
        if even and has_equal_counts:
            return Exactness("even", f"{name} is exact only with micro-batches of one size")
    return Exactness("whole", f"{name} is not exact on any split of these rows")


def _check(bench: Bench, windows: int) -> tuple[list[OracleNote], dict[tuple[int, int], float]]:
    def task(stage: Literal["oracle", "logic"], shape: tuple[int, int]) -> Task:
        window = most_ragged_window(bench.recipe, shape[0], windows)
        return Task(stage=stage, configuration=_SHAPES.index(shape), window=window)

    # The remainder of one row comes last, since BatchNorm refuses it.
    tasks = [task("oracle", _EVEN), task("logic", _WHOLE), task("logic", _EVEN)]
    tasks += [task("oracle", _UNEVEN), task("logic", _UNEVEN)]
    records: list[Record] = []
    try:
        bench.launch(bench.recipe, _SHAPES, tasks, records.append)
    except LaunchFailedError:
        if records and not any(isinstance(each, LogicCheck) for each in records):
            raise  # the oracle ran, so it is the strategy
    errors = {_SHAPES[e.configuration]: e.error for e in records if isinstance(e, LogicCheck)}
    return [each for each in records if isinstance(each, OracleNote)], errors
