"""Which tasks run in which launch, and in what order."""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from accum_bench.data.rows import Row, most_ragged_window
from accum_bench.job import Task
from accum_bench.schema import Configuration, Device, Stage


@dataclass(frozen=True)
class Launch:
    title: str
    workload: str
    device: Device
    ranks: int
    tasks: list[Task]


def schedule(
    configurations: list[Configuration], rows: dict[str, list[Row]], steps: int, repeats: int
) -> list[list[Launch]]:
    """For each workload and device: launches that verify everything, then launches that time."""
    groups: dict[tuple[str, Device], dict[int, Configuration]] = {}
    for index, each in enumerate(configurations):
        groups.setdefault((each.workload, each.device), {})[index] = each
    return [
        [
            Launch(title, workload, device, ranks, tasks)
            for title, ranks, tasks in (
                *_verifying(members, rows[workload], steps),
                *_timing(members, steps, repeats),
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
    members: dict[int, Configuration], rows: list[Row], steps: int
) -> list[tuple[str, int, list[Task]]]:
    def tasks(stage: Stage, indices: list[int]) -> list[Task]:
        return [
            Task(
                stage=stage,
                configuration=index,
                window=most_ragged_window(rows, members[index].batch, steps),
            )
            for index in indices
        ]

    def one_for_each(key: Callable[[Configuration], Hashable]) -> list[int]:
        return list({key(each): index for index, each in members.items()}.values())

    launches = []
    for ranks in sorted({1, *(each.ranks for each in members.values())}):
        own = [index for index, each in members.items() if each.ranks == ranks]
        in_float64, in_own_precision = tasks("logic", own), tasks("rounding", own)
        if ranks == 1:  # the oracle is one process, so that no fault of the ranks can reach it
            oracles = tasks("oracle", one_for_each(lambda each: each.batch))
            in_float64 = [*oracles, *tasks("skew", [min(members)]), *in_float64]
            baselines = tasks("baseline", one_for_each(lambda each: (each.batch, each.precision)))
            in_own_precision = baselines + in_own_precision
        launches.append(("verifying", ranks, in_float64 + in_own_precision))
    return launches


def _timing(
    members: dict[int, Configuration], steps: int, repeats: int
) -> list[tuple[str, int, list[Task]]]:
    """Configurations take turns on each window, so that a slow minute slows them all alike."""
    shuffler = random.Random(0)
    launches = []
    for repeat in range(repeats):
        for ranks in sorted({each.ranks for each in members.values()}):
            own = [index for index, each in members.items() if each.timed and each.ranks == ranks]
            tasks = [
                Task(stage="timing", configuration=index, window=window, repeat=repeat)
                for window in range(steps)
                for index in shuffler.sample(own, len(own))
            ]
            if repeat == 0:  # memory repeats exactly, and profiling comes after the timed steps
                tasks += [Task(stage="memory", configuration=index) for index in own]
            launches.append((f"timing {repeat + 1}/{repeats}", ranks, tasks))
    return launches
