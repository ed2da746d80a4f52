"""Brings the ranks' records to rank 0, and its verdict back, through the process group's store.

A collective would have to fit in between the script's own, and would hang if a rank stayed away.
"""

import io
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accum_impls import _torch
from accum_impls._observer.records import StepRecord

# The ranks have just synced a gradient, so none is far behind.
PATIENCE = timedelta(seconds=120)
_PIECE = 2**22  # bytes; a TCPStore refuses a value of more than 8 MiB


class Exchange:
    def __init__(self) -> None:
        self._store: Any = None
        self._default: Any = None
        self._steps = 0

    def judged(self, record: StepRecord, judge: Callable[[list[StepRecord]], Any]) -> Any:
        """What `judge` returns on rank 0. Raises a RuntimeError if a rank does not come."""
        if self._default is not (default := _torch.default_store()):
            self._default, self._steps = default, 0
            number = default.add(f"accum_impls/watches/{record['rank']}", 1)
            self._store = dist.PrefixStore(f"accum_impls/watch/{number}", default)
        store, self._steps = self._store, self._steps + 1
        answer = f"{self._steps}/verdict"
        if record["rank"]:
            _send(store, f"{self._steps}/{record['rank']}", record)
            store.wait([answer], PATIENCE)
            return pickle.loads(store.get(answer))
        keys = [f"{self._steps}/{rank}" for rank in range(1, record["ranks"])]
        store.wait(keys, PATIENCE)
        result = judge([record, *(_received(store, key) for key in keys)])
        store.set(answer, pickle.dumps(result))
        store.delete_key(f"{self._steps - 1}/verdict")
        return result


def _send(store: Any, key: str, record: StepRecord) -> None:
    torch.save(record, file := io.BytesIO())
    whole = file.getvalue()
    for number, start in enumerate(starts := range(0, len(whole), _PIECE)):
        store.set(f"{key}/{number}", whole[start : start + _PIECE])
    store.set(key, str(len(starts)))


def _received(store: Any, key: str) -> StepRecord:
    keys = [f"{key}/{number}" for number in range(int(store.get(key)))]
    whole = b"".join(map(store.get, keys))
    for each in (key, *keys):
        store.delete_key(each)
    return torch.load(io.BytesIO(whole))
