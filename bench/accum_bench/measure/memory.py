import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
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
    with (
        _freeing_on_this_thread(),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled,
    ):
        step()
    assert profiled.profiler is not None
    assert profiled.profiler.kineto_results is not None
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return Peak(resident + max(accumulate(changes, initial=0)), None)


def _freeing_on_this_thread() -> AbstractContextManager[Any]:
    """The profiler misses what gloo's threads free, and FSDP2's buffers would seem to pile up.

    A pause after each collective lets gloo drop its reference first.
    """
    wait = dist.Work.wait

    def wait_and_pause(*args: Any, **kwargs: Any) -> bool:
        is_done = wait(*args, **kwargs)
        time.sleep(0.01)
        return is_done

    return mock.patch.object(dist.Work, "wait", wait_and_pause)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Storage that several tensors share counts once."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)  # a rank's shard
    storages = (tensor.untyped_storage() for tensor in local)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
