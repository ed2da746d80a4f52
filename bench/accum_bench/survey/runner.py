"""Runs a survey's open cells under torchrun, on all cores, and stores each as it arrives."""

import json
import tempfile
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import accum_bench
import accum_impls
from accum_bench.output.terminal import Display
from accum_bench.process import torchrun
from accum_bench.process.machine import usable_cores
from accum_bench.results import store
from accum_bench.results.sources import Sources
from accum_bench.survey.catalogue import ENVIRONMENT
from accum_bench.survey.records import Cell, Header, Survey, Task, TinyModel

WORKER = "accum_bench.survey.worker"

_MOST_TASKS = 128  # in one launch, so that a long list spreads over the cores
_MOST_CORES = 8  # each rank holds torch and a framework in memory


def run_survey(
    survey: Survey,
    pythons: list[str],
    out: Path,
    timeout: float,
    display: Display,
    sources: Sources | None = None,
) -> None:
    header, tiny = survey.header, set(survey.tiny)
    tasks = [
        task
        for task in (*header.cells(), *header.row_checks())
        if not (header.entrants[task.entrant].missing or header.models[task.model].obstacle)
    ]
    finished = {task for task, cell in survey.cells.items() if cell.status in ("ok", "skipped")}
    waiting = _batches(header, pythons, [task for task in tasks if task not in finished])
    done, cores = len(finished), min(usable_cores(), _MOST_CORES)

    def keep(task: Task, fields: dict[str, Any]) -> None:
        nonlocal done
        entrant, done = header.entrants[task.entrant], done + 1
        built = {name: fields.pop(name) for name in ("architecture", "settings") if name in fields}
        if built and (key := (task.model, entrant.versions["transformers"])) not in tiny:
            tiny.add(key)
            store.append(out, TinyModel(model=task.model, transformers=key[1], **built))
        store.append(out, Cell(task=task, **fields))
        display.show(done, len(tasks), f"survey: {entrant.title}, {header.models[task.model].name}")

    display.show(done, len(tasks), "survey: starting torchrun")
    with ExitStack() as stack:
        running: list[_Launch] = []
        while waiting or running:
            busy = sum(each.ranks for each in running)
            if waiting and (not running or busy + waiting[0][0].ranks <= cores):
                own = waiting.popleft()
                running.append(_Launch(header, pythons[own[0].entrant], own, timeout, stack))
                continue
            time.sleep(torchrun.POLL_S)
            for each in list(running):
                if (arrived := each.poll()) and sources:
                    sources.require_unchanged()
                for task, fields in arrived:
                    keep(task, fields)
                if each.job.is_over:
                    running.remove(each)
                    if each.left:
                        waiting.append(list(each.left))
                    if each.has_failed:
                        path = store.keep_log(out, "crash", each.job.child.output())
                        display.say(f"Some cells did not finish; see {path}")


def _batches(header: Header, pythons: list[str], tasks: list[Task]) -> deque[list[Task]]:
    groups = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task.ranks, task.model)):
        framework = header.entrants[task.entrant].framework
        groups[task.ranks, framework, pythons[task.entrant]].append(task)
    return deque(
        group[start : start + _MOST_TASKS]
        for group in groups.values()
        for start in range(0, len(group), _MOST_TASKS)
    )


class _Launch:
    def __init__(
        self, header: Header, python: str, tasks: list[Task], timeout: float, stack: ExitStack
    ) -> None:
        self.left, self.ranks = deque(tasks), tasks[0].ranks
        self.has_failed = self._is_set_up = False
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accum-bench-")))
        # torchrun's ranks import from their folder. So another environment gets our code, and
        # none of the packages beside it.
        for package in (accum_bench, accum_impls):
            (folder / package.__name__).symlink_to(package.__path__[0])
        command = torchrun.torchrun_command(self.ranks, WORKER, folder, python=python)
        environment = torchrun.torchrun_environment(1) | ENVIRONMENT
        self.job = torchrun.RunningJob(
            command, environment, folder, _job(header, tasks), len(tasks), timeout
        )
        stack.callback(self.job.close)

    def poll(self) -> list[tuple[Task, dict[str, Any]]]:
        arrived = []
        for line in self.job.new_lines():
            if self._is_set_up:
                arrived.append((self.left.popleft(), json.loads(line)))
            self._is_set_up = True
        if self.job.is_over:
            self.job.close()
            if failure := self.job.failure():
                status = "timeout" if failure.status == "timeout" else "crash"
                lost = [
                    self.left.popleft() for _ in range(1 if self._is_set_up else len(self.left))
                ]
                arrived += [
                    (task, {"status": status, "explanation": failure.message}) for task in lost
                ]
        self.has_failed |= any(each.get("status") in ("crash", "timeout") for _, each in arrived)
        return arrived


def _job(header: Header, tasks: list[Task]) -> str:
    models = [(each.model_type, each.given, each.head) for each in header.models]
    return json.dumps(
        {
            "framework": header.entrants[tasks[0].entrant].framework,
            "tasks": [
                {
                    "variant": header.entrants[task.entrant].variant,
                    "model": models[task.model],
                    "scenario": task.scenario,
                }
                for task in tasks
            ],
        }
    )
