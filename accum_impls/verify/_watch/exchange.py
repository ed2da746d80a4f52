"""Brings the ranks' records to rank 0, and its verdict back, through the process group's store.

A collective would have to fit in between the script's own, and would hang if a rank stayed away.
"""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accum_impls import _torch
from accum_impls._observer.records import StepRecord

# The ranks have just synced a gradient, so none is far behind.
PATIENCE = timedelta(seconds=120)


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
            store.set(f"{self._steps}/{record['rank']}", pickle.dumps(record))
            store.wait([answer], PATIENCE)
            return pickle.loads(store.get(answer))
        keys = [f"{self._steps}/{rank}" for rank in range(1, record["ranks"])]
        store.wait(keys, PATIENCE)
        result = judge([record, *(pickle.loads(store.get(key)) for key in keys)])
        store.set(answer, pickle.dumps(result))
        for key in (*keys, f"{self._steps - 1}/verdict"):
            store.delete_key(key)
        return result
