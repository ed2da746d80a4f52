"""Which splits a strategy is exact on, from a few rows in float64."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from accum_bench.catalogue import entry_of, is_users_own
from accum_bench.process.failures import ChildFailure
from accum_bench.results.schema import LogicCheck, OracleNote, Record
from accum_bench.run.job import Task
from accum_bench.run.plan.measurements import LaunchFailedError, Measurer
from accum_bench.workloads.recipe import StoredRecipe, most_ragged_window
from accum_impls.bench_api import judge_logic

_WHOLE, _EVEN, _UNEVEN = _SHAPES = [(4, 4), (4, 2), (5, 2)]  # a rank's rows and micro-batch


@dataclass(frozen=True)
class Exactness:
    splits: Literal["any", "even", "whole", "none", "unknown"]
    reason: str = ""

    def allows(self, batch: int, rows: int) -> bool:
        return {"even": batch % rows == 0, "whole": batch == rows}.get(self.splits, True)


@dataclass(frozen=True)
class Evidence:
    notes: list[OracleNote]
    errors: dict[tuple[int, int], float]  # for each shape that finished
    failure: ChildFailure | None
    were_alike: bool  # whether the checked rows had equal counts
    worst_errors: dict[tuple[int, int], float] = field(default_factory=dict)  # of a parameter


def find_exactness(measurer: Measurer, windows: int, has_equal_counts: bool) -> Exactness:
    evidence = _check(measurer, windows)
    if evidence.failure and evidence.failure.status == "oom" and measurer.device == "cuda":
        evidence = _check(replace(measurer, device="cpu"), windows)  # float64 needs twice the room
    name = measurer.strategy
    found = conclude(name, evidence, has_equal_counts)
    if measurer.ranks == 1:
        return found
    # The few rows may give the ranks equal counts by chance.
    if found.splits == "whole" and not has_equal_counts and entry_of(name).needs_equal_counts:
        found = Exactness("none", f"{name} weights these rows wrongly even without a split")
    on_ranks = f" on {measurer.ranks} ranks" if found.splits == "none" else ""
    return replace(found, reason=found.reason + on_ranks)


def conclude(name: str, evidence: Evidence, has_equal_counts: bool) -> Exactness:
    errors, failure = evidence.errors, evidence.failure
    adds_up = all(note.adds_over_rows for note in evidence.notes)
    judged = {
        shape: judge_logic(error, evidence.worst_errors.get(shape, 0), adds_up=adds_up)
        for shape, error in errors.items()
    }
    exact = {shape for shape, each in judged.items() if each.verdict == "pass"}
    wrong = {shape for shape, each in judged.items() if each.verdict == "fail"}

    def unknown(shape: tuple[int, int]) -> Exactness:
        if shape in errors:
            why = f"{name} is off by {errors[shape]:.0e}, which is rounding or a tiny fault"
        else:
            why = f"{failure.status}: {failure.message}" if failure else "it did not finish"
        return Exactness("unknown", why)

    if not all(note.repeatable for note in evidence.notes):
        return Exactness("unknown", "the model is random even with its dropout off")
    if _WHOLE in wrong:
        return Exactness("none", f"{name} is off by {errors[_WHOLE]:.2g} even without a split")
    if _WHOLE not in exact:
        return unknown(_WHOLE)
    if not adds_up:
        return Exactness("whole", "The loss does not add up over rows, so no split is exact")
    no_split = Exactness("whole", f"{name} is not exact on any split of these rows")
    # The few rows may be alike by chance.
    if _EVEN in wrong or (not has_equal_counts and entry_of(name).needs_equal_counts):
        return no_split
    if _EVEN not in exact:
        return unknown(_EVEN)
    if has_equal_counts and _UNEVEN not in exact:
        found = "is exact" if _UNEVEN in wrong else "could be shown to be exact"
        return Exactness("even", f"{name} {found} only with micro-batches of one size")
    if _UNEVEN not in exact:
        return no_split if _UNEVEN in wrong else unknown(_UNEVEN)
    if evidence.were_alike and not has_equal_counts and is_users_own(name):
        return Exactness("unknown", "the checked rows have equal counts, and others do not")
    return Exactness("any")


def _check(measurer: Measurer, windows: int) -> Evidence:
    recipe, ranks = measurer.recipe, measurer.ranks
    # If the ranks' shares of the real batch differ, so do those of the uneven one.
    batches = {
        _EVEN[0]: _EVEN[0] * ranks,
        _UNEVEN[0]: _UNEVEN[0] * ranks + bool(measurer.batch % ranks),
    }
    if not isinstance(recipe, StoredRecipe):  # it has small windows all through its rows
        windows = max(windows, windows * measurer.batch // batches[_UNEVEN[0]])
    chosen = {rows: most_ragged_window(recipe, rows, windows) for rows in batches.values()}
    shapes = [(batches[rows], size) for rows, size in _SHAPES]

    def task(stage: Literal["oracle", "logic"], shape: tuple[int, int]) -> Task:
        window = chosen[batches[shape[0]]]
        return Task(stage=stage, configuration=_SHAPES.index(shape), window=window)

    # The remainder of one row comes last, since BatchNorm refuses it.
    tasks = [task("oracle", _EVEN), task("logic", _WHOLE), task("logic", _EVEN)]
    tasks += [task("oracle", _UNEVEN), task("logic", _UNEVEN)]
    launches = [(measurer, tasks)]
    if ranks > 1:  # the oracle is one process, so that no fault of the ranks can reach it
        oracles, checks = ([e for e in tasks if e.stage == stage] for stage in ("oracle", "logic"))
        launches = [(replace(measurer, ranks=1), oracles), (measurer, checks)]
    records: list[Record] = []
    try:
        with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
            ends = (
                m.launch(recipe, shapes, own, records.append, Path(folder)) for m, own in launches
            )
            failure = next(filter(None, ends), None)
    except LaunchFailedError as error:
        has_only_the_oracle = records and not any(isinstance(e, LogicCheck) for e in records)
        if has_only_the_oracle or not error.was_set_up:
            raise  # the strategy or the model does not run at all
        failure = error.failure
    found = {_SHAPES[e.configuration]: e for e in records if isinstance(e, LogicCheck)}
    return Evidence(
        [each for each in records if isinstance(each, OracleNote)],
        {shape: each.error for shape, each in found.items()},
        failure,
        all(len(set(recipe.counts(*each))) == 1 for each in chosen.items()),
        {shape: each.worst_error for shape, each in found.items()},
    )
