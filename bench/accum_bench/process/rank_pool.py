"""Ranks that stay alive in one process group and run the functions that they are sent.

Hypothesis draws and shrinks in the sender's process only: ranks that shrank alone would hang.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from accum_bench.process import calls
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.process.torchrun import torchrun_command, torchrun_environment

Result = TypeVar("Result")


class RankPool:
    """Collectives get half of `timeout`, so that a rank that waits in vain can still say so."""

    def __init__(self, size: int, device: str, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        command = partial(torchrun_command, size, calls.__name__)
        self._ranks = calls.Callees(command, torchrun_environment(threads=1), size)

    def run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> list[Result]:
        """`function(*args, **kwargs)` on every rank; the results in the order of the ranks."""
        return self.run_within(self._timeout, function, *args, **kwargs)

    def run_within(
        self, seconds: float, function: Callable[..., Result], *args: Any, **kwargs: Any
    ) -> list[Result]:
        if not self._ranks.are_running:
            join = partial(_join, self._device, self._timeout / 2, os.getcwd())
            self._ranks.call(LEAST_SET_UP_S, join)
        return self._ranks.call(seconds, partial(function, *args, **kwargs))

    def close(self) -> None:
        self._ranks.close()


def _join(device: str, timeout: float, folder: str) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL needs a GPU for each rank; gloo lets two ranks share one.
    nccl = device == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if nccl:
        _start_nccl(timeout)
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    os.chdir(folder)


def _start_nccl(timeout: float) -> None:
    """It connects on first use of each collective, which can take longer than a case may."""
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group("nccl", timeout=timedelta(seconds=LEAST_SET_UP_S), device_id=device)
    own, whole = (torch.ones(size, device=device) for size in (1, dist.get_world_size()))
    dist.broadcast(own, 0)
    dist.all_reduce(own)
    dist.all_gather(list(whole.split(1)), own)
    dist.reduce_scatter(own, list(whole.split(1)))
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
