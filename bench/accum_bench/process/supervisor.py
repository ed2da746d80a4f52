"""The one way to start a child process, watch it, time it out and end all that it started."""

import math
import os
import re
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from accum_bench.process.failures import ChildFailure, failure_in
from accum_bench.process.tree import MARK_VARIABLE, ProcessTree

Ending = Literal["exited", "timeout"]

LEAST_SET_UP_S = 180  # a short --timeout is meant for steps, not for importing a framework
POLL_S = 0.05
_LIST_CHILDREN_S = 0.5
_LOG_BYTES = 2**24


class Child:
    """A command in a session of its own, so that Ctrl-C reaches the supervisor alone.

    Its output goes to `log`. One of our own programs runs in the log's folder, away from the
    user's files, which could shadow a module, and has the pipe of `parent_watch` as its input.
    The user's command, with `is_users=True`, runs where the user is and has no input.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        *,
        is_users: bool = False,
    ) -> None:
        self._log, self._is_users, mark = log, is_users, secrets.token_hex(8)
        self._limit = self._deadline = math.inf
        self._listed_at, self._kills_before = time.monotonic(), _kernel_oom_kills()
        scratch = {} if is_users else {"TMPDIR": str(log.parent)}  # torchrun leaves a folder there
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                cwd=None if is_users else log.parent,
                env={**environment, **scratch, MARK_VARIABLE: mark},
                stdin=subprocess.DEVNULL if is_users else subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._tree: ProcessTree | None = ProcessTree(self._process.pid, mark)

    @property
    def status(self) -> int | None:
        """The exit status, which is negative for a signal, or None while it runs."""
        return self._process.poll()

    def allow(self, seconds: float) -> None:
        """Sets the time limit anew, counted from now."""
        self._limit, self._deadline = seconds, time.monotonic() + seconds

    def poll(self) -> Ending | None:
        if self.status is not None:
            return "exited"
        now = time.monotonic()
        # Listing takes CPU time from ranks that are being timed, and ours leave no orphans.
        if self._is_users and self._tree and now - self._listed_at > _LIST_CHILDREN_S:
            self._tree.remember_children()
            self._listed_at = now
        return "timeout" if now > self._deadline else None

    def wait_until(self, is_done: Callable[[], object], every: float = POLL_S) -> Ending | None:
        """None once `is_done()` is true. It is asked once more after the child has ended."""
        while True:
            ending = self.poll()
            if is_done():
                return None
            if ending:
                return ending
            time.sleep(every)

    def output(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(self._log.stat().st_size - _LOG_BYTES, 0))
            return file.read().decode(errors="replace")

    def failure(self, ending: Ending | None, messages: Sequence[str] = ()) -> ChildFailure:
        """Why it did not finish. `messages` are its processes' own, in the order of time."""
        log = self.output()
        if ending == "timeout":
            return ChildFailure("timeout", f"no answer within {self._limit:g} s", log)
        if _kernel_oom_kills() > self._kills_before and "SIGKILL" in "".join([log, *messages]):
            return ChildFailure("oom", "the kernel killed a process for lack of memory", log)
        return failure_in(log, messages)

    def close(self) -> None:
        """Ends it and all that it started. A second Ctrl-C waits until that is done."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            if self._tree:
                self._tree.kill()
                self._tree = None  # its process ids may be given to others now
            self._process.wait()
            if self._process.stdin:
                self._process.stdin.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def environment_with(threads: int) -> dict[str, str]:
    return os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def _kernel_oom_kills() -> int:
    statistics = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", statistics.read_text()) if statistics.exists() else None
    return int(found[1]) if found else 0
