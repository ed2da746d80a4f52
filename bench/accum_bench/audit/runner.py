"""Runs the command once with the probe inside, under a guard, and leaves no process behind."""

import itertools
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accum_bench.audit import environment
from accum_bench.audit.guard.caches import caches
from accum_bench.audit.guard.kinds import DENIED_WRITE
from accum_bench.audit.guard.sandbox import Sandbox
from accum_bench.audit.guard.scratch import work_paths
from accum_bench.audit.options import AuditOptions, Split
from accum_bench.audit.probe.settings import LOG, MARKS, RECORDS, Settings
from accum_bench.errors import ExitStatus, InputError
from accum_bench.process.failures import out_of_memory_line
from accum_bench.process.supervisor import Child

WIDENED = {"off-autocast", "off-16_bits"}
_LOADS_WITHIN_S = 30
_LOG_LINES = 25
_LOG_CHARACTERS = 2**18
_HOW_IT_LOADS = (
    "It comes through PYTHONPATH and sitecustomize, so the command has to start Python on this "
    "machine with the environment that it is given, and without -I, -E or -S."
)


class ScriptError(Exception):
    """The run gave nothing to judge. `log` is the end of the script's output."""

    def __init__(self, message: str, status: ExitStatus, log: str, marks: set[str]) -> None:
        super().__init__(message)
        self.status, self.log, self.marks = status, log, marks


class CrashError(ScriptError):
    pass


class BatchTooLargeError(CrashError):
    """The run was out of memory, and a smaller micro-batch may fit."""


@dataclass(frozen=True)
class Finished:
    split: Split
    records: Path
    marks: set[str]


@dataclass
class Runner:
    options: AuditOptions
    folder: Path
    say: Callable[[str], None]
    sandbox: Sandbox = field(default_factory=Sandbox)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def run(self, split: Split, **overrides: Any) -> Finished:
        """The overrides are fields of the probe's settings."""
        command = self.options.command_for(split)
        self.say(f"{split.title}, {split}: {shlex.join(command)}")
        while True:
            folder = self.folder / str(next(self._numbers))
            settings = replace(self._settings(folder, split), **overrides)
            ending, log = self._start(command, settings)
            finished = Finished(split, folder / RECORDS, _marks(folder))
            if "cannot_start" in finished.marks:
                raise InputError(f"Cannot start {command[0]!r}: {log}.")
            has_crashed = isinstance(ending, int) and ending != 0
            if reason := self.sandbox.step_down(finished.marks, log, has_crashed=has_crashed):
                self.say(reason)
                continue
            try:
                self._require_steps(finished, ending, log)
            except CrashError:
                # What follows the loop is not audited, and the first steps stand on their own.
                has_enough = (finished.records / f"0-{settings.steps}-0.pt").exists()
                is_leading = settings.goes_on and settings.later_steps is None and has_enough
                if not (is_leading or "left_the_loop" in finished.marks):
                    raise
                finished.marks.add("crashed")
            return finished

    def _start(self, command: list[str], settings: Settings) -> tuple[int | str, str]:
        """The exit status or why the script was stopped, and the end of its output."""
        folder = Path(settings.folder)
        guarded = self.sandbox.command_for(command, settings)
        child = Child(guarded, environment.prepare(settings), folder / LOG, is_users=True)
        with closing(child):
            ending = self._follow(child, folder)
        self.sandbox.finish(command, settings)
        return ending, _end_of(child.output())

    def _settings(self, folder: Path, split: Split) -> Settings:
        options, command = self.options, self.options.command_for(split)
        ranks = options.ranks or 1
        sizes = {options.batch, options.batch // ranks, options.micro_batch}
        return Settings(
            folder=str(folder),
            auditor_pid=os.getpid(),
            steps=options.first_steps,
            batch=options.batch,
            micro_batch=split.micro_batch,
            accum_steps=split.accum_steps,
            row_counts=sorted({*sizes, options.reference_micro_batch or options.batch}),
            across_ranks=ranks > 1,
            is_one_run=options.is_one_run,
            guard=self.sandbox.guard.name,
            caches=[str(each.path) for each in caches(command)],
            work=work_paths(command),
        )

    def _follow(self, child: Child, folder: Path) -> int | str:
        child.allow(self.options.timeout)
        loads_by = time.monotonic() + min(_LOADS_WITHIN_S, self.options.timeout)

        def reason_to_stop() -> str:
            marks = _marks(folder)
            done = [each.split("-") for each in marks if each.startswith("done-")]
            if done and len(done) >= int(done[0][2]):
                return "done"
            if child.status is not None:
                return ""
            if "stuck" in marks or any(each.startswith("unsupported-") for each in marks):
                return "stuck"
            return "unguarded" if "loaded" not in marks and time.monotonic() > loads_by else ""

        child.wait_until(reason_to_stop)
        return reason_to_stop() or ("timeout" if child.status is None else child.status)

    def _require_steps(self, finished: Finished, ending: int | str, log: str) -> None:
        run, marks = f"The {finished.split.title} run ({finished.split})", finished.marks
        numbers = (int(each.name.split("-")[1]) for each in finished.records.glob("0-*-0.pt"))
        steps = max(numbers, default=0)
        when = f"after step {steps}" if steps else "before its first optimizer step"
        refused = [each.partition("-")[2] for each in marks if each.startswith("unsupported-")]
        if refused:
            message = f"The script uses {refused[0]}, which two runs cannot compare. Audit it in "
            message += "one run, without --batch, --micro-batch and placeholders."
            raise ScriptError(message, ExitStatus.BAD_INPUT, "", marks)
        if self.sandbox.denial:
            message = DENIED_WRITE.format(run=run, complaint=self.sandbox.denial)
            raise ScriptError(message, ExitStatus.BAD_INPUT, log, marks)
        if isinstance(ending, int) and ending:
            how = f"with status {ending}" if ending > 0 else f"by {signal.Signals(-ending).name}"
            message = f"{run} crashed {when}, and ended {how}."
            if "loaded" not in marks:
                message += " It never loaded the probe."
            if out_of_memory_line(log) or ending == -signal.SIGKILL:
                if finished.split.micro_batch > 1:
                    message += _with_fewer_rows(finished)
                    raise BatchTooLargeError(message, ExitStatus.LAUNCH_FAILED, log, marks)
            elif self.sandbox.guard.may_have_caused(log):
                message += f" {self.sandbox.guard.advice}"
            raise CrashError(message, ExitStatus.LAUNCH_FAILED, log, marks)
        if "loaded" not in marks:
            message = f"{run} never loaded the probe. {_HOW_IT_LOADS}"
            raise ScriptError(message, ExitStatus.BAD_INPUT, log, marks)
        if ending == "timeout":
            message = (
                f"{run} timed out {when}: it took over {self.options.timeout:g} s (--timeout)."
            )
            if finished.split.ranks > 1:
                message += " Ranks hang when they do not all make the same collectives."
            raise ScriptError(message, ExitStatus.LAUNCH_FAILED, log, marks)
        if not steps:
            why = "It ended without calling step() on a torch.optim.Optimizer."
            if ending == "stuck":
                why = "It ran hundreds of backward passes without one."
            elif "torch" not in marks:
                why = f"No process that had the probe imported torch. {_HOW_IT_LOADS}"
            message = f"{run} never made an optimizer step. {why}"
            raise ScriptError(message, ExitStatus.BAD_INPUT, log, marks)


def _with_fewer_rows(finished: Finished) -> str:
    option = "--reference-micro-batch" if finished.split.title == "reference" else "--micro-batch"
    advice = f" If it is out of memory, give {option} a value under {finished.split.micro_batch}."
    if finished.marks & WIDENED:
        advice += " An audit runs in fp32, which can double the memory."
    return advice


def _marks(folder: Path) -> set[str]:
    return set(os.listdir(folder / MARKS))


def _end_of(output: str) -> str:
    text = output[-_LOG_CHARACTERS:]
    # torchrun follows the script's own traceback with pages of its own.
    text = (
        re.split(r"^[WE]\d{4} [\d:.]+ \d+ \S*elastic/multiprocessing", text, flags=re.M)[0] or text
    )
    text = re.sub(r'.*File ".*/_accum_probe/.*\n(?:(?:\[rank\d+\]: )?    .*\n)*', "", text)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f]", "", text)
    lines = [line.rpartition("\r")[2][:300] for line in text.replace("\r\n", "\n").split("\n")]
    return "\n".join([line for line in lines if line.strip()][-_LOG_LINES:])
