from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from accum_bench.measure.clock import synchronize


class Peak(NamedTuple):
    allocated: int
    reserved: int | None


def peak_of(step: Callable[[], object], device: torch.device, resident: int) -> Peak:
    """The most bytes that tensors hold at once. `resident` bytes exist before the step begins."""
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.empty_cache()  # or the cache of an earlier configuration would count
        torch.cuda.reset_peak_memory_stats(device)
        step()
        synchronize(device)
        return Peak(torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device))
    # The resident set is too coarse: it can read zero for a step of several MiB.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    assert profiled.profiler is not None
    assert profiled.profiler.kineto_results is not None
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return Peak(resident + max(accumulate(changes, initial=0)), None)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Storage that several tensors share counts once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
