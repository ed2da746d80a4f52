"""A plan's throw-away launches. Running out of memory ends a launch, and not the plan."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from accum_bench.catalogue import GRAD_CACHED, is_users_own
from accum_bench.process.failures import ChildFailure
from accum_bench.results.schema import (
    Configuration,
    Device,
    Memory,
    Precision,
    Record,
    Timing,
)
from accum_bench.results.sources import Sources
from accum_bench.run.job import Job, Progress, Task
from accum_bench.run.launch import launch
from accum_bench.workloads.recipe import Recipe, with_dropout


class LaunchFailedError(Exception):
    def __init__(self, failure: ChildFailure, was_set_up: bool = True) -> None:
        super().__init__(f"A launch ended with {failure.status}: {failure.message}")
        self.failure, self.was_set_up = failure, was_set_up


class _OverBudgetError(Exception):
    pass


@dataclass(frozen=True)
class Measurer:
    recipe: Recipe
    strategy: str
    batch: int
    device: Device
    precision: Precision
    timeout: float
    sources: Sources = field(default_factory=Sources)
    ranks: int = 1

    @property
    def share(self) -> int:
        """The rows of the fullest rank."""
        return -(-self.batch // self.ranks)

    def configuration(self, batch: int, size: int) -> Configuration:
        return Configuration(
            workload="",
            device=self.device,
            precision=self.precision,
            batch=batch,
            ranks=self.ranks,
            parallel="ddp" if self.ranks > 1 else "none",
            strategy=self.strategy,
            micro_batch=size,
            timed=True,
        )

    def peaks(self, sizes: list[int], budget: int) -> dict[int, int]:
        """Bytes for each size, up to the first that is too large, with the largest rows."""
        # From the second micro-batch on the gradient is there too, and only a loss of the whole
        # batch or a user's strategy can need more later.
        keeps_more = self.strategy == GRAD_CACHED or is_users_own(self.strategy)
        shapes = [
            (self.batch if keeps_more else min(self.batch, 2 * s * self.ranks), s) for s in sizes
        ]
        tasks = [Task(stage="memory", configuration=index) for index in range(len(sizes))]
        peaks: dict[int, int] = {}

        def note(record: Record) -> None:
            if isinstance(record, Memory):
                peak = max(record.reserved_by_rank or record.allocated_by_rank)
                peaks[sizes[record.configuration]] = peak
                if peak > budget:
                    raise _OverBudgetError

        worst = with_dropout(self.recipe.at_its_largest())
        with suppress(_OverBudgetError):
            self.launch(worst, shapes, [Task(stage="warm_up", configuration=0), *tasks], note)
        return peaks

    def seconds(self, sizes: list[int], steps: int) -> dict[int, float]:
        """One launch's mean step for each size that finished. The sizes take turns."""
        times: dict[int, list[float]] = {size: [] for size in sizes}

        def note(record: Record) -> None:
            if isinstance(record, Timing):
                times[sizes[record.configuration]].append(max(record.seconds_by_rank))

        indices = range(len(sizes))
        tasks = [Task(stage="warm_up", configuration=index) for index in indices]
        tasks += [
            Task(stage="timing", configuration=(index + window) % len(sizes), window=window)
            for window in range(steps)
            for index in indices
        ]
        shapes = [(self.batch, size) for size in sizes]
        if failure := self.launch(with_dropout(self.recipe), shapes, tasks, note):
            raise LaunchFailedError(failure)
        return {size: sum(each) / steps for size, each in times.items()}

    def launch(
        self,
        recipe: Recipe,
        shapes: list[tuple[int, int]],
        tasks: list[Task],
        on_record: Callable[[Record], None],
        oracle_folder: Path | None = None,
    ) -> ChildFailure | None:
        """Only running out of memory is returned."""
        configurations = [self.configuration(batch, size) for batch, size in shapes]
        was_set_up = False

        def on_progress(progress: Progress) -> None:
            nonlocal was_set_up
            was_set_up = True
            self.sources.add(progress.sources)
            for record in progress.records:
                on_record(record)

        with tempfile.TemporaryDirectory(prefix="accum-bench-") as folder:
            job = Job(
                recipe=recipe,
                device=self.device,
                ranks=self.ranks,
                parallel=configurations[0].parallel,
                steps=1,
                configurations=configurations,
                tasks=tasks,
                oracle_folder=oracle_folder or Path(folder),
                timeout=self.timeout,
            )
            failure = launch(job, on_progress)
        self.sources.require_unchanged()
        if failure is not None and failure.status != "oom":
            raise LaunchFailedError(failure, was_set_up)
        return failure
