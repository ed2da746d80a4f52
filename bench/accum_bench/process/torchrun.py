"""Ranks under torchrun, and a job whose ranks report their progress line by line."""

import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from accum_bench.process import parent_watch
from accum_bench.process.failures import ChildFailure
from accum_bench.process.job_files import JOB_FILE, PROGRESS_FILE, errors_in
from accum_bench.process.supervisor import LEAST_SET_UP_S, Child, Ending, environment_with

POLL_S = 0.25  # seldom, since the ranks may be timed


class Placement(NamedTuple):
    """Where the ranks meet. Alone, torchrun picks a free port, so two runs do not clash."""

    options: Sequence[str] = ("--standalone", "--local-addr=127.0.0.1")
    interfaces: Sequence[str] = ("lo", "lo0")
    should_stop: Callable[[], bool] = lambda: False


ONE_NODE = Placement()


def torchrun_command(
    ranks: int,
    module: str,
    folder: Path,
    placement: Placement = ONE_NODE,
    python: str = sys.executable,
) -> list[str]:
    options = [*placement.options, f"--nproc-per-node={ranks}"]
    torchrun = [python, "-m", parent_watch.__name__, "torch.distributed.run"]
    return [*torchrun, *options, "-m", module, str(folder)]


def torchrun_environment(threads: int, placement: Placement = ONE_NODE) -> dict[str, str]:
    environment = environment_with(threads)
    # Left alone, gloo resolves the host's name, which can stall, fail or lead to the wrong card.
    for _, interface in socket.if_nameindex():
        if interface in placement.interfaces:
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    return environment


class RunningJob:
    """Its ranks read `job` from `folder`, and write a line after set-up and one after each task.

    `timeout` is the limit for each task.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path,
        job: str,
        tasks: int,
        timeout: float,
    ) -> None:
        (folder / JOB_FILE).write_text(job, encoding="utf-8")
        self._folder, self._timeout, self._lines_left = folder, timeout, tasks + 1
        self._progress, self._unfinished = (folder / PROGRESS_FILE).open("w+b"), b""
        self._ending: Ending | None = None
        self.child = Child(command, environment, folder / "log")
        self.child.allow(max(timeout, LEAST_SET_UP_S))

    @property
    def is_over(self) -> bool:
        """Already at the last line, since an orderly exit would take seconds more."""
        return self._ending is not None or not self._lines_left

    def new_lines(self) -> list[bytes]:
        ending = self.child.poll()  # first, so that the lines written before the end are all read
        *lines, self._unfinished = (self._unfinished + self._progress.read()).split(b"\n")
        self._lines_left -= len(lines)
        if lines:
            self.child.allow(self._timeout)
        self._ending = None if lines and ending == "timeout" else ending
        return lines

    def failure(self) -> ChildFailure | None:
        if not self._lines_left:
            return None
        return self.child.failure(self._ending, errors_in(self._folder))

    def close(self) -> None:
        self.child.close()
        self._progress.close()
