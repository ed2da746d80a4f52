"""Makes a hang under NCCL an exception. NCCL's own watchdog would end the process instead."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from accum_impls import _torch

_POLL_S = 0.2
_SHARE_OF_TIMEOUT = 0.8  # to come before NCCL's watchdog


@contextmanager
def nccl_watchdog(device: torch.device) -> Iterator[None]:
    """Aborts NCCL's groups and raises TimeoutError if a collective of the block never ends."""
    if not _nccl_groups():
        yield
        return
    finished, aborted = threading.Event(), threading.Event()
    thread = threading.Thread(target=_watch, args=(finished, aborted), daemon=True)
    thread.start()
    try:
        yield
        if torch.cuda.is_initialized():  # a collective returns as soon as it is queued
            torch.cuda.synchronize(device if device.type == "cuda" else None)
    finally:
        finished.set()
        thread.join()
        if aborted.is_set():  # whatever the block did after that is void
            raise TimeoutError("a collective timed out")


def _watch(finished: threading.Event, aborted: threading.Event) -> None:
    first_seen: dict[int, float] = {}
    while not finished.wait(_POLL_S):
        now = time.monotonic()
        if any(
            now - first_seen.setdefault(each["record_id"], now)
            > _SHARE_OF_TIMEOUT * each["timeout_ms"] / 1000
            for each in _torch.pending_nccl_collectives()
        ):
            aborted.set()
            groups = _nccl_groups()
            with ThreadPoolExecutor(len(groups)) as pool:  # one abort can wait for another
                list(pool.map(lambda group: group.abort(), groups))
            return


def _nccl_groups() -> list[Any]:
    groups = _torch.process_groups()
    return [each for each in groups if "nccl" in dist.get_backend_config(each)]
