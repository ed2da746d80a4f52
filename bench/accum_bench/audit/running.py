"""Runs the command once with the probe inside, and leaves no process or new file behind."""

import itertools
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from accum_bench.audit import environment, files
from accum_bench.audit.family import Family
from accum_bench.audit.probe.settings import MARKS, RECORDS, Settings
from accum_bench.audit.request import Request, Split
from accum_bench.errors import ExitStatus, InputError

_POLL_S = 0.05
_LOADS_WITHIN_S = 30
_LOG_LINES = 25
_LOG_BYTES = 2**18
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


@dataclass(frozen=True)
class Finished:
    split: Split
    records: Path
    marks: set[str]


@dataclass
class Runner:
    request: Request
    folder: Path
    say: Callable[[str], None]
    guarded: set[str] = field(default_factory=set)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def run(
        self,
        split: Split,
        *,
        width: str = "float32",
        row_order: str = "guess",
        may_shuffle: bool = True,
    ) -> Finished:
        folder = self.folder / str(next(self._numbers))
        command = self.request.command_for(split)
        variables = environment.prepare(
            self._settings(folder, split, width, row_order, may_shuffle)
        )
        self.say(f"{split.title}, {split}: {shlex.join(command)}")
        with (folder / "log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    command,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C reaches this process alone, which cleans up
                )
            except OSError as error:
                raise InputError(f"Cannot start {command[0]!r}: {error.strerror}.") from None
            family = Family(process, str(folder))
            try:
                ending = self._follow(process, family, folder)
            finally:
                with _uninterrupted():
                    family.kill()
                    self.guarded |= files.guarded(folder)
                    files.remove_created(folder)
        finished = Finished(split, folder / RECORDS, _marks(folder))
        self._require_steps(finished, ending, _end_of(folder / "log"))
        return finished

    def _settings(
        self, folder: Path, split: Split, width: str, row_order: str, may_shuffle: bool
    ) -> Settings:
        request = self.request
        sizes = {request.batch, request.batch // request.accumulated.ranks, request.micro_batch}
        return Settings(
            folder=str(folder),
            auditor_pid=os.getpid(),
            steps=request.steps,
            batch=request.batch,
            micro_batch=split.micro_batch,
            accum_steps=split.accum_steps,
            row_counts=sorted({*sizes, request.reference.micro_batch}),
            across_ranks=request.accumulated.ranks > 1,
            may_shuffle=may_shuffle,
            row_order=row_order,
            width=width,
            caches=environment.download_caches(),
        )

    def _follow(
        self, process: "subprocess.Popen[bytes]", family: Family, folder: Path
    ) -> int | str:
        """The exit status, or why the script is to be stopped."""
        started = time.monotonic()
        for poll in itertools.count():
            status, marks, waited = process.poll(), _marks(folder), time.monotonic() - started
            done = [each.split("-") for each in marks if each.startswith("done-")]
            if done and len(done) >= int(done[0][2]):
                return "done"
            if status is not None:
                return status
            if "stuck" in marks or any(each.startswith("unsupported-") for each in marks):
                return "stuck"
            if "loaded" not in marks and waited > min(_LOADS_WITHIN_S, self.request.timeout):
                return "unguarded"
            if waited > self.request.timeout:
                break
            if poll % 10 == 0:
                family.look()
            time.sleep(_POLL_S)
        return "timeout"

    def _require_steps(self, finished: Finished, ending: int | str, log: str) -> None:
        run, marks = f"The {finished.split.title} run ({finished.split})", finished.marks
        steps = len(list(finished.records.glob("0-*-0.pt")))
        when = f"after step {steps}" if steps else "before its first optimizer step"
        refused = [each.partition("-")[2] for each in marks if each.startswith("unsupported-")]
        if refused:
            message = f"The script uses {refused[0]}, whose gradients the probe cannot read."
            raise ScriptError(message, ExitStatus.BAD_INPUT, "", marks)
        if isinstance(ending, int) and ending:
            how = f"with status {ending}" if ending > 0 else f"by {signal.Signals(-ending).name}"
            message = f"{run} crashed {when}, and ended {how}."
            if "loaded" not in marks:
                message += " It never loaded the probe."
            if re.search("out of memory|can't allocate memory", log) or ending == -signal.SIGKILL:
                message += " If the full batch does not fit, give --reference-micro-batch."
            raise CrashError(message, ExitStatus.LAUNCH_FAILED, log, marks)
        if "loaded" not in marks:
            message = f"{run} never loaded the probe. {_HOW_IT_LOADS}"
            raise ScriptError(message, ExitStatus.BAD_INPUT, log, marks)
        if ending == "timeout":
            message = (
                f"{run} timed out {when}: it took over {self.request.timeout:g} s (--timeout)."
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


def _marks(folder: Path) -> set[str]:
    return set(os.listdir(folder / MARKS))


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        text = file.read().decode(errors="replace")
    # torchrun follows the script's own traceback with pages of its own.
    text = (
        re.split(r"^[WE]\d{4} [\d:.]+ \d+ \S*elastic/multiprocessing", text, flags=re.M)[0] or text
    )
    text = re.sub(r'.*File ".*/_accum_probe/.*\n(?:(?:\[rank\d+\]: )?    .*\n)*', "", text)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f]", "", text)
    lines = [line.rpartition("\r")[2][:300] for line in text.replace("\r\n", "\n").split("\n")]
    return "\n".join([line for line in lines if line.strip()][-_LOG_LINES:])


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C waits until the cleaning is done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
