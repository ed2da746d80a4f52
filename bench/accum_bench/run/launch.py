"""Starts one job's ranks on this node, and follows their progress."""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from accum_bench.process import torchrun
from accum_bench.process.failures import ChildFailure
from accum_bench.process.machine import usable_cores
from accum_bench.run.job import Job, Progress

WORKER = "accum_bench.run.worker"

# Configurations share a process. Left alone, glibc returns what one of them freed, and in some
# launches the next pays for the page faults. 32 MiB is where its own threshold ends up.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def launch(
    job: Job,
    on_progress: Callable[[Progress], None],
    placement: torchrun.Placement = torchrun.ONE_NODE,
) -> ChildFailure | None:
    """Calls `on_progress` after set-up and after each task. Returns why it ended early, if so."""
    local_ranks = job.ranks // job.nodes
    threads = max(1, usable_cores() // local_ranks)
    environment = _STEADY_HEAP | torchrun.torchrun_environment(threads, placement)
    environment["HF_HUB_OFFLINE"] = "1"  # everything was downloaded before the first launch
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as name:
        command = torchrun.torchrun_command(local_ranks, WORKER, Path(name), placement)
        running = torchrun.RunningJob(
            command, environment, Path(name), job.model_dump_json(), len(job.tasks), job.timeout
        )
        with closing(running):
            if not job.is_first_node:  # it gets no lines, and is told when to stop
                running.child.allow(math.inf)
            while True:
                is_told_to_stop = placement.should_stop()
                for line in running.new_lines():
                    on_progress(Progress.model_validate_json(line))
                if running.is_over or is_told_to_stop:
                    break
                time.sleep(torchrun.POLL_S)
        return running.failure()
