"""The memory that a plan may use when none is given."""

from contextlib import suppress
from pathlib import Path

import psutil

from accum_bench.process.machine import Gpu

# A container's limit, under cgroup 2 and 1. psutil sees only the host's.
_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def default_limit(gpus: list[Gpu], ranks: int) -> tuple[int, str]:
    """Bytes for each rank, and where the figure comes from."""
    if gpus:
        smallest = min(gpus[:ranks], key=lambda gpu: gpu.memory_gib)
        return int(smallest.memory_gib * 2**30), f"all of the {smallest.name}"
    # A CPU has no error to catch. The first size that is too large needs at most twice as much
    # as the last that fits, so with half even that one runs.
    shared = f", shared by {ranks} ranks" if ranks > 1 else ""
    return _free_bytes() // (2 * ranks), f"half of the memory that is free{shared}"


def _free_bytes() -> int:
    free = [psutil.virtual_memory().available]
    for name in _LIMITS:
        with suppress(OSError, ValueError):  # "max" stands for no limit
            free.append(int((_CGROUP / name).read_text()))
    return min(free)
