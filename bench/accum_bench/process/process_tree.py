"""Every process that descends from the audited command, also one that has left its parent."""

import contextlib
import os
import subprocess

import psutil

from accum_bench.audit.probe.settings import FOLDER_VARIABLE


class Family:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: str) -> None:
        self._process, self._folder = process, folder
        self._known = {psutil.Process(process.pid)}

    def look(self) -> None:
        """Remembers the children, since an orphan can no longer be found through its parent."""
        with contextlib.suppress(psutil.Error):
            self._known.update(psutil.Process(self._process.pid).children(recursive=True))

    def kill(self) -> None:
        """All are frozen first, so that none starts another, or saves when its peer dies."""
        frozen: set[psutil.Process] = set()
        while found := self._living() - frozen:
            for member in found:
                with contextlib.suppress(psutil.Error):
                    member.suspend()
            frozen |= found
        for member in frozen:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._process.wait()
        psutil.wait_procs([each for each in frozen if _is_running(each)], timeout=0.2)

    def _living(self) -> set[psutil.Process]:
        members = {each for each in psutil.process_iter() if self._is_marked(each)} | self._known
        for member in list(members):
            with contextlib.suppress(psutil.Error):
                members.update(member.children(recursive=True))
        return set(filter(_is_running, members))

    def _is_marked(self, process: psutil.Process) -> bool:
        """By the command's own session, or by the variable that only this run has."""
        with contextlib.suppress(psutil.Error, OSError):
            return (
                os.getsid(process.pid) == self._process.pid
                or process.environ().get(FOLDER_VARIABLE) == self._folder
            )
        return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
