"""Which tasks run in which launch, in what order, and which are left after --resume."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from accum_bench.catalogue import FULL_BATCH
from accum_bench.results.schema import (
    Configuration,
    Device,
    Link,
    LogicCheck,
    Memory,
    Parallel,
    RoundingCheck,
    SkewPoint,
    Stage,
    Timing,
    Trained,
    TrainedReference,
    Training,
)
from accum_bench.results.store import Results
from accum_bench.run.job import Task
from accum_bench.workloads.recipe import Recipe, TextRecipe, most_ragged_window

_Spread = tuple[int, Parallel]


@dataclass(frozen=True)
class Launch:
    title: str
    workload: str
    device: Device
    ranks: int
    parallel: Parallel
    tasks: list[Task]


def schedule(
    configurations: list[Configuration],
    recipes: dict[str, Recipe],
    steps: int,
    repeats: int,
    nodes: int = 1,
    training: Sequence[Training] = (),
) -> list[list[Launch]]:
    """For each workload and device: launches that verify everything, that time, and that train."""
    groups: dict[tuple[str, Device], dict[int, Configuration]] = {}
    for index, each in enumerate(configurations):
        groups.setdefault((each.workload, each.device), {})[index] = each
    return [
        [
            Launch(title, workload, device, *spread, tasks)
            for title, spread, tasks in (
                *_verifying(members, recipes[workload], steps, nodes),
                *_timing(members, steps, repeats),
                *_training(members, training),
            )
            if tasks
        ]
        for (workload, device), members in groups.items()
    ]


def with_warm_ups(tasks: list[Task]) -> list[Task]:
    """A fresh process runs each configuration once before it measures any."""
    measured = (task.configuration for task in tasks if task.stage in ("timing", "memory"))
    return [Task(stage="warm_up", configuration=index) for index in dict.fromkeys(measured)] + tasks


def _verifying(
    members: dict[int, Configuration], recipe: Recipe, steps: int, nodes: int
) -> list[tuple[str, _Spread, list[Task]]]:
    def tasks(stage: Stage, indices: list[int]) -> list[Task]:
        return [
            Task(
                stage=stage,
                configuration=index,
                window=most_ragged_window(recipe, members[index].batch, steps),
            )
            for index in indices
        ]

    def one_for_each(key: Callable[[Configuration], Hashable]) -> list[int]:
        return list({key(each): index for index, each in members.items()}.values())

    launches: list[tuple[str, _Spread, list[Task]]] = []
    alone: _Spread = (1, "none")
    for spread in sorted({alone, *map(_spread_of, members.values())}):
        own = [index for index, each in members.items() if _spread_of(each) == spread]
        in_float64, in_own_precision = tasks("logic", own), tasks("rounding", own)
        if spread == alone:  # the oracle is one process, so that no fault of the ranks can reach it
            oracles = tasks("oracle", one_for_each(lambda each: each.batch))
            is_timed = any(each.timed for each in members.values())
            has_skew = is_timed and isinstance(recipe, TextRecipe)
            skew = tasks("skew", [min(members)] if has_skew else [])
            in_float64 = [*oracles, *skew, *in_float64]
            baselines = tasks("baseline", one_for_each(lambda each: (each.batch, each.precision)))
            in_own_precision = baselines + in_own_precision
        elif nodes > 1 and len(launches) == 1:
            in_own_precision += tasks("link", own[:1])
        launches.append(("verifying", spread, in_float64 + in_own_precision))
    return launches


def _timing(
    members: dict[int, Configuration], steps: int, repeats: int
) -> list[tuple[str, _Spread, list[Task]]]:
    """Configurations take turns on each window, so that a slow minute slows them all alike."""
    shuffler = random.Random(0)
    launches = []
    for repeat in range(repeats):
        for spread in sorted(set(map(_spread_of, members.values()))):
            own = [i for i, each in members.items() if each.timed and _spread_of(each) == spread]
            tasks = [
                Task(stage="timing", configuration=index, window=window, repeat=repeat)
                for window in range(steps)
                for index in shuffler.sample(own, len(own))
            ]
            if repeat == 0:  # memory repeats exactly, and profiling comes after the timed steps
                tasks += [Task(stage="memory", configuration=index) for index in own]
            launches.append((f"timing {repeat + 1}/{repeats}", spread, tasks))
    return launches


def _training(
    members: dict[int, Configuration], training: Sequence[Training]
) -> list[tuple[str, _Spread, list[Task]]]:
    """Seed after seed, so that a resumed run needs few of the references again."""
    by_spread: dict[_Spread, list[Task]] = {(1, "none"): []}
    for plan in training:
        own = [index for index in plan.configurations if index in members]
        one_for_each_precision = {members[index].precision: index for index in own}.values()
        runs: list[tuple[Stage, int, _Spread]]
        runs = [("reference", index, (1, "none")) for index in one_for_each_precision]
        runs += [
            ("training", index, _spread_of(members[index]))
            for index in own
            if (members[index].strategy, members[index].ranks) != (FULL_BATCH, 1)  # the reference
        ]
        for seed, (stage, index, spread) in product(range(plan.seeds), runs):
            by_spread.setdefault(spread, []).extend(
                Task(stage=stage, configuration=index, window=step, repeat=seed)
                for step in range(plan.steps)
            )
    return [("training", spread, by_spread[spread]) for spread in sorted(by_spread)]


def _spread_of(configuration: Configuration) -> _Spread:
    return configuration.ranks, configuration.parallel


def unfinished(group: list[Launch], results: Results) -> list[Launch]:
    """A launch's timings are taken again together, since its configurations have to take turns."""
    timed = {(each.configuration, each.repeat, each.window) for each in results.of(Timing)}
    done = {
        (each.kind, each.configuration)
        for each in results.records
        if isinstance(each, LogicCheck | RoundingCheck | Memory)
    }
    skewed = {(each.workload, each.device) for each in results.of(SkewPoint)}
    # The oracle's gradients are not kept, so any check that is left needs them anew.
    needs_oracle = any(
        task.stage in ("logic", "rounding") and (task.stage, task.configuration) not in done
        for launch in group
        for task in launch.tasks
    )

    trained = {(each.configuration, each.seed) for each in results.of(Trained)}
    references = _references_needed(group, results, trained)

    def is_left(launch: Launch, task: Task) -> bool:
        match task.stage:
            case "training":
                return (task.configuration, task.repeat) not in trained
            case "reference":
                own = results.header.configurations[task.configuration]
                return (own.batch, own.precision, task.repeat) in references
            case "oracle" | "baseline":
                return needs_oracle
            case "skew":
                return (launch.workload, launch.device) not in skewed
            case "link":
                return not results.of(Link)
            case "timing":
                turns = (each for each in launch.tasks if each.stage == "timing")
                return any((e.configuration, e.repeat, e.window) not in timed for e in turns)
        return (task.stage, task.configuration) not in done

    return [replace(each, tasks=[t for t in each.tasks if is_left(each, t)]) for each in group]


def _references_needed(
    group: list[Launch], results: Results, trained: set[tuple[int, int]]
) -> set[tuple[int, str, int]]:
    """By batch, precision and seed. Weights are not kept, so what is left needs them anew."""
    stored = {
        (each.batch, each.precision, each.seed)
        for each in results.of(TrainedReference)
        if (each.workload, each.device) == (group[0].workload, group[0].device)
    }
    needed = set()
    for task in (task for launch in group for task in launch.tasks):
        own = results.header.configurations[task.configuration]
        key: tuple[int, str, int] = own.batch, own.precision, task.repeat
        if task.stage == "training" and (task.configuration, task.repeat) not in trained:
            needed.add(key)
        elif task.stage == "reference" and key not in stored:
            needed |= {key, (own.batch, own.precision, 0)}  # it is held against seed 0's
    return needed
