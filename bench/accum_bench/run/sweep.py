"""Works through the schedule. A failure becomes a record, and the rest runs in a fresh launch."""

import tempfile
from collections import deque
from pathlib import Path

from accum_bench.output.terminal import Display
from accum_bench.process.failures import ChildFailure
from accum_bench.report.phrases import plural
from accum_bench.results import store
from accum_bench.results.schema import (
    JUDGING_STAGES,
    SHARDED,
    TRAINING_STAGES,
    Configuration,
    Failure,
    Notice,
    OracleNote,
    Source,
    Stage,
    TrainedReference,
)
from accum_bench.results.sources import Sources
from accum_bench.run.job import Job, Progress, Task, recipe_for
from accum_bench.run.multinode import MultiNode
from accum_bench.run.schedule import Launch, schedule, unfinished, with_warm_ups
from accum_bench.workloads.recipe import Recipe

_SHARED_STAGES = {
    "oracle": "float64 oracle",
    "baseline": "plain full batch",
    "skew": "skew study",
    "link": "speed of the link",
    "reference": "full batch",
}


class Sweep:
    def __init__(
        self,
        results: store.Results,
        recipes: dict[str, Recipe],
        out: Path,
        timeout: float,
        display: Display,
        multinode: MultiNode,
        sources: Sources,
        *,
        times_anyway: bool = False,
    ) -> None:
        header = results.header
        self._header, self._recipes, self._out = header, recipes, out
        self._timeout, self._display, self._multinode = timeout, display, multinode
        self._sources = sources
        sources.add([*header.sources, *results.of(Source)])
        effort = header.steps, header.repeats, header.nodes, header.training
        groups = schedule(header.configurations, recipes, *effort)
        self._groups = [unfinished(group, results) for group in groups]
        self._total = sum(len(each.tasks) for group in self._groups for each in group)
        self._done = 0
        self._failed: set[int] = set()
        self._failed_references: set[int] = set()
        self._references = set(map(_subject, results.of(TrainedReference)))
        self._times_anyway = times_anyway
        self._without_verdict: set[int] = set()
        self._notices: set[Notice] = set(results.of(Notice))

    def run(self) -> None:
        try:
            for group in self._groups:
                with tempfile.TemporaryDirectory(prefix="accum-bench-") as oracle_folder:
                    for planned in group:
                        self._finish(planned, Path(oracle_folder))
        finally:
            self._note_written_files()
        self._display.show(self._total, self._total, "done")

    def _finish(self, planned: Launch, oracle_folder: Path) -> None:
        pending, finished_at = planned.tasks, self._done + len(planned.tasks)
        while pending := [task for task in pending if self._is_wanted(task)]:
            self._done = finished_at - len(pending)
            pending = self._attempt(planned, pending, oracle_folder)
        self._done = finished_at

    def _is_wanted(self, task: Task) -> bool:
        if task.stage == "reference":  # its configuration only stands for the others
            return task.configuration not in self._failed_references
        is_in_vain = (
            task.stage in ("timing", "memory") and task.configuration in self._without_verdict
        )
        return task.configuration not in self._failed and not is_in_vain

    def _attempt(self, planned: Launch, tasks: list[Task], oracle_folder: Path) -> list[Task]:
        """Launch once, and return the tasks that are left."""
        queue, is_set_up = deque(with_warm_ups(tasks)), False
        job = Job(
            recipe=recipe_for(self._recipes, planned.workload, tasks[0]),
            device=planned.device,
            ranks=planned.ranks,
            parallel=planned.parallel,
            nodes=min(planned.ranks, self._header.nodes),
            steps=self._header.steps,
            configurations=self._header.configurations,
            training=self._header.training,
            tasks=list(queue),
            oracle_folder=oracle_folder,
            timeout=self._timeout,
        )
        title = f"{planned.title}, {plural(planned.ranks, 'rank')}"
        if planned.parallel in SHARDED:
            title += f" with {planned.parallel}"

        def on_progress(progress: Progress) -> None:
            nonlocal is_set_up
            # Not between timed steps, whose code was loaded when the launch was set up.
            if not is_set_up or not _is_a_bare_step(queue[0], progress):
                self._sources.require_unchanged()
                self._note_written_files()
            self._keep(progress)
            if any(
                isinstance(each, OracleNote) and not each.repeatable for each in progress.records
            ):
                cause = "the model is random even with its dropout off"
                self._give_up_on(self._affected_by(queue[0]), cause, is_final=True)
            if is_set_up:
                self._done += queue.popleft().stage != "warm_up"
            is_set_up = True
            if queue:
                self._display.show(self._done, self._total, f"{title}: {self._label(queue[0])}")

        self._display.show(self._done, self._total, f"{title}: starting torchrun")
        failed = self._multinode.lead(job, on_progress)
        if failed is None:
            return []
        self._sources.require_unchanged()  # half an edit is no failure of the strategy
        if not is_set_up:
            lost: dict[int, Stage] = {}
            for task in tasks:  # the oracle's tasks come first, and stand for others too
                keeps_stage = task.stage in (*_SHARED_STAGES, *TRAINING_STAGES)
                lost |= dict.fromkeys(
                    self._affected_by(task), task.stage if keeps_stage else "set_up"
                )
            self._fail(lost, title, failed)
            return []
        task = queue.popleft()
        self._fail(dict.fromkeys(self._affected_by(task), task.stage), self._label(task), failed)
        return [each for each in queue if each.stage != "warm_up"]

    def _note_written_files(self) -> None:
        for source in self._sources.withdraw_written():
            store.append(self._out, source)

    def _keep(self, progress: Progress) -> None:
        for source in self._sources.add(progress.sources):
            store.append(self._out, source)
        for record in progress.records:
            if isinstance(record, Notice):
                if record in self._notices:
                    continue
                self._notices.add(record)
                self._display.say(record.message)
            if isinstance(record, TrainedReference) and _subject(record) in self._references:
                continue  # trained again only for its weights
            store.append(self._out, record)

    def _affected_by(self, task: Task) -> set[int]:
        shared = {"oracle": {"batch"}, "baseline": {"batch", "precision"}}.get(task.stage)
        if shared is None:
            return {task.configuration}
        shared |= {"workload", "device"}
        configurations = self._header.configurations
        key = configurations[task.configuration].model_dump(include=shared)
        return {
            i for i, each in enumerate(configurations) if each.model_dump(include=shared) == key
        }

    def _fail(self, stages: dict[int, Stage], label: str, failed: ChildFailure) -> None:
        status, message, log = failed
        unjudged, is_final = set(), False
        for index, stage in sorted(stages.items()):
            failure = Failure(configuration=index, stage=stage, status=status, message=message)
            store.append(self._out, failure)
            if stage == "reference":
                self._failed_references.add(index)
            elif stage not in JUDGING_STAGES:
                self._failed.add(index)
            elif stage in ("oracle", "logic"):
                unjudged.add(index)
                is_final = failure.rules_out_a_verdict
        path = store.keep_log(self._out, status, log)
        self._display.say(f"{status}: {label}: {message} (see {path})")
        if unjudged:
            self._give_up_on(
                unjudged, f"the check in float64 ended with {message}", is_final=is_final
            )

    def _give_up_on(self, indices: set[int], cause: str, *, is_final: bool) -> None:
        """A time without a verdict cannot win, so it is taken only where the user may want it."""
        if is_final and not self._times_anyway:
            self._without_verdict |= indices
            then = "They are not timed. To time them all the same, add --time-anyway."
        else:
            then = "They are still timed, but cannot win. Press Ctrl-C if that is of no use."
        share = f"{len(indices)} of {len(self._header.configurations)} configurations"
        self._display.say(f"No verdict is possible for {share}: {cause.rstrip('.')}. {then}")

    def _label(self, task: Task) -> str:
        each: Configuration = self._header.configurations[task.configuration]
        own = f"{each.strategy}, micro-batch {each.micro_batch}, {each.precision}"
        if task.stage in TRAINING_STAGES:
            where = f"seed {task.repeat}, step {task.window + 1}"
            return f"{_SHARED_STAGES.get(task.stage, own)} ({where})"
        return _SHARED_STAGES.get(task.stage, f"{own} ({task.stage.replace('_', '-')})")


def _is_a_bare_step(task: Task, progress: Progress) -> bool:
    is_training = task.stage in TRAINING_STAGES and not progress.records
    return is_training or task.stage in ("warm_up", "timing")


def _subject(reference: TrainedReference) -> tuple[object, ...]:
    names = ("workload", "device", "precision", "batch", "seed")
    return tuple(getattr(reference, name) for name in names)
