import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def seconds_of(step: Callable[[], object], device: torch.device) -> float:
    """Wall time from a start that all ranks share until this rank's device is idle."""
    dist.barrier()
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start
