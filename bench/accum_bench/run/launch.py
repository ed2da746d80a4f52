"""Starts one job under torchrun, follows its progress, and leaves no process behind."""

import contextlib
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from accum_bench.process.machine import usable_cores
from accum_bench.results.schema import FailureStatus
from accum_bench.run.job import ERROR_FILES, JOB_FILE, PROGRESS_FILE, Job, Progress, RankError

WORKER = "accum_bench.run.worker"

_POLL_S = 0.25
_LEAST_SET_UP_S = 120  # a short --timeout is meant for steps, not for importing torch
# Configurations share a process. Left alone, glibc returns what one of them freed, and in some
# launches the next pays for the page faults. 32 MiB is where its own threshold ends up.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# On a CPU, running out of memory is a plain RuntimeError or an abort, so the text has to tell.
OUT_OF_MEMORY = re.compile(
    r"^.*(MemoryError|out of memory|can(no|')t allocate memory|could not create a primitive"
    r"|bad_alloc|ALLOC_FAILED).*",
    re.IGNORECASE | re.MULTILINE,
)


class Breakdown(NamedTuple):
    status: FailureStatus
    message: str
    log: str


class Placement(NamedTuple):
    """Where a launch's ranks meet. Alone, torchrun picks a free port, so two runs do not clash."""

    options: Sequence[str] = ("--standalone", "--local-addr=127.0.0.1")
    interface: str | None = None
    should_stop: Callable[[], bool] = lambda: False


_ALONE = Placement()


def torchrun_command(
    ranks: int, module: str, *arguments: str, placement: Placement = _ALONE
) -> list[str]:
    options = [*placement.options, f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, *arguments]


def torchrun_environment(threads: int, placement: Placement = _ALONE) -> dict[str, str]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    # Left alone, gloo resolves the host's name, which can stall, fail or lead to the wrong card.
    wanted = ("lo", "lo0") if placement is _ALONE else (placement.interface,)
    for _, interface in socket.if_nameindex():
        if interface in wanted:
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    return environment


def kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """torchrun gives each rank a session of its own, so a process group would miss them."""
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(process.pid)
            launcher.suspend()  # so that it starts no rank after they have been listed
            for child in launcher.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
    process.wait()


def exit_with(pid: int) -> None:
    """For a rank: a launcher that was killed outright cannot stop it, so it keeps watch."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)
            while launcher.status() != psutil.STATUS_ZOMBIE:
                time.sleep(2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def launch(
    job: Job, on_progress: Callable[[Progress], None], placement: Placement = _ALONE
) -> Breakdown | None:
    """Calls `on_progress` after set-up and after each task. Returns why it ended early, if so."""
    local_ranks = job.ranks // job.nodes
    threads = max(1, usable_cores() // local_ranks)
    environment = _STEADY_HEAP | torchrun_environment(threads, placement)
    environment["HF_HUB_OFFLINE"] = "1"  # everything was downloaded before the first launch
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as name:
        folder = Path(name)
        (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        (folder / PROGRESS_FILE).touch()
        kills_before = _kernel_oom_kills()
        with (folder / "log").open("wb") as log_file:
            process = subprocess.Popen(
                torchrun_command(local_ranks, WORKER, name, placement=placement),
                cwd=folder,  # away from the user's files, which could shadow a module
                env=environment | {"TMPDIR": name},  # torchrun leaves a folder there
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches this process alone, which cleans up
            )
            try:
                lines, waited = _follow(
                    process, folder / PROGRESS_FILE, job, on_progress, placement.should_stop
                )
            finally:
                kill_tree(process)
        if lines > len(job.tasks):
            return None
        log = (folder / "log").read_text(errors="replace")
        if waited is not None:
            return Breakdown("timeout", f"no answer within {waited:g} s", log)
        return _cause(folder, log, _kernel_oom_kills() > kills_before)


def _follow(
    process: "subprocess.Popen[bytes]",
    path: Path,
    job: Job,
    on_progress: Callable[[Progress], None],
    should_stop: Callable[[], bool],
) -> tuple[int, float | None]:
    """The number of lines that arrived, and the limit if it ran out."""
    lines, unfinished = 0, b""
    limit = max(job.timeout, _LEAST_SET_UP_S) if job.is_first_node else math.inf
    since = time.monotonic()
    with path.open("rb") as file:
        while True:
            ended = process.poll() is not None or should_stop()
            *complete, unfinished = (unfinished + file.read()).split(b"\n")
            for line in complete:
                on_progress(Progress.model_validate_json(line))
                lines, limit, since = lines + 1, job.timeout, time.monotonic()
            if ended or lines > len(job.tasks):  # an orderly exit would take seconds more
                return lines, None
            if time.monotonic() - since > limit:
                return lines, limit
            time.sleep(_POLL_S)


def _cause(folder: Path, log: str, kernel_killed: bool) -> Breakdown:
    """When one rank dies the others raise too, so look for the first cause."""
    if kernel_killed and "SIGKILL" in log:
        return Breakdown("oom", "the kernel killed a rank for lack of memory", log)
    texts = filter(None, (path.read_bytes() for path in folder.glob(ERROR_FILES)))
    errors = sorted(map(RankError.model_validate_json, texts), key=lambda error: error.time)
    return cause_in(log, [error.message for error in errors])


def cause_in(log: str, messages: Sequence[str] = ()) -> Breakdown:
    """`messages` are the ranks' own, in the order of time."""
    if found := OUT_OF_MEMORY.search("\n".join(messages) or log):
        return Breakdown("oom", found[0].strip()[:400], log)
    # torchrun ends the surviving ranks with SIGTERM, and one that loses its peer may abort.
    consequences = {"SIGTERM", "SIGABRT"} if messages else {"SIGTERM"}
    if signals := set(re.findall(r"\bSIG[A-Z]{3,4}\b", log)) - consequences:
        return Breakdown("crash", f"a rank was ended by {min(signals)}", log)
    messages = [*messages, *re.findall(r"^(?:\[rank\d+\]: )?(\w+Error\b.{,400})", log, re.M)]
    return Breakdown("crash", messages[0] if messages else "a rank exited without a message", log)


def _kernel_oom_kills() -> int:
    statistics = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", statistics.read_text()) if statistics.exists() else None
    return int(found[1]) if found else 0
