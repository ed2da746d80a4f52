"""Every process that descends from a child, also one that has left its parent or its session."""

import contextlib
import os

import psutil

MARK_VARIABLE = "ACCUM_BENCH_CHILD"


class ProcessTree:
    """`mark` is the value of MARK_VARIABLE in the root's environment, and in no other tree's."""

    def __init__(self, pid: int, mark: str) -> None:
        self._root, self._mark = psutil.Process(pid), mark
        self._known = {self._root}

    def remember_children(self) -> None:
        """An orphan can no longer be found through its parent."""
        with contextlib.suppress(psutil.Error):
            self._known.update(self._root.children(recursive=True))

    def kill(self) -> None:
        """All are frozen first, so that none starts another, or saves when a sibling dies."""
        frozen: set[psutil.Process] = set()
        while found := self._running() - frozen:
            for member in found:
                with contextlib.suppress(psutil.Error):
                    member.suspend()
            frozen |= found
        for member in frozen:
            with contextlib.suppress(psutil.Error):
                member.kill()
        descendants = frozen - {self._root}  # the root's exit status is for its owner to collect
        psutil.wait_procs(list(filter(_is_running, descendants)), timeout=0.2)

    def _running(self) -> set[psutil.Process]:
        members = set(filter(self._is_marked, psutil.process_iter())) | self._known
        for member in list(members):
            with contextlib.suppress(psutil.Error):
                members.update(member.children(recursive=True))
        return set(filter(_is_running, members))

    def _is_marked(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return (
                os.getsid(process.pid) == self._root.pid
                or process.environ().get(MARK_VARIABLE) == self._mark
            )
        return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
