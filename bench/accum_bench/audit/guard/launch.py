"""Enters a guard of the kernel, proves it on a canary, and becomes the audited command.

It runs without site-packages, so that it starts at once.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

from accum_bench.audit.guard import landlock, overlay
from accum_bench.audit.probe.files.layer import is_within
from accum_bench.audit.probe.settings import (
    DOWNLOADS,
    LAYERS,
    LOG,
    MARKS,
    RECORDS,
    TEMPORARY,
    mark,
    settings,
)

_START = f"import sys; sys.path.append(sys.argv.pop(1)); from {__name__} import main; main()"
_ENTERS_WITHIN_S = 20  # a dead network mount never answers


def launcher() -> list[str]:
    """To be followed by the command."""
    return [sys.executable, "-I", "-S", "-B", "-c", _START, str(Path(__file__).parents[3])]


def main() -> None:
    signal.alarm(_ENTERS_WITHIN_S)
    try:
        _enter()
    except OSError as error:
        sys.exit(str(error).removeprefix(f"[Errno {error.errno}] "))
    signal.alarm(0)
    mark("guarded")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        mark("cannot_start")
        sys.exit(error.strerror)


def _enter() -> None:
    run = settings()
    if run.guard == "probe":
        return
    canary = Path(run.folder, "canary")
    (canary / "folder").mkdir(parents=True)
    for name in ("file", "folder/file"):
        (canary / name).write_text("before")
    real = os.open(canary, os.O_RDONLY)  # still the real folder once the guard is in force
    writable = [f"{run.folder}/{name}" for name in (MARKS, RECORDS, DOWNLOADS)]
    if run.guard == "overlay":
        work = [*run.work, *run.caches, f"{run.folder}/{TEMPORARY}"]
        overlay.enter(f"{run.folder}/{LAYERS}", writable, work)
    else:
        writable += [f"{run.folder}/{name}" for name in (LAYERS, TEMPORARY, LOG)]
        if not any(is_within(each, "/dev/shm") for each in (run.folder, *run.work)):
            writable.append("/dev/shm")  # for semaphores and shared tensors
        landlock.enter(writable)
    try:
        (canary / "file").write_text("changed")
        (canary / "new").touch()
        shutil.rmtree(canary / "folder")
        (canary / "folder").mkdir()  # fails in an overlay whose upper layer has no attributes
    except PermissionError:
        if run.guard == "overlay":
            raise
    names = sorted(os.listdir(real))
    if names != ["file", "folder"] or os.stat("file", dir_fd=real).st_size != len("before"):
        raise OSError("a trial write got past it")
