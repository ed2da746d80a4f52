"""What is left of a schedule, given the results that are stored."""

from dataclasses import replace

from accum_bench.results.schema import Link, LogicCheck, Memory, RoundingCheck, SkewPoint, Timing
from accum_bench.results.store import Results
from accum_bench.run.job import Task
from accum_bench.run.schedule import Launch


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

    def is_left(launch: Launch, task: Task) -> bool:
        match task.stage:
            case "oracle" | "baseline":
                return needs_oracle
            case "skew":
                return (launch.workload, launch.device) not in skewed
            case "link":
                return not results.of(Link)
            case "timing":
                own = (each for each in launch.tasks if each.stage == "timing")
                return any((e.configuration, e.repeat, e.window) not in timed for e in own)
        return (task.stage, task.configuration) not in done

    return [replace(each, tasks=[t for t in each.tasks if is_left(each, t)]) for each in group]
