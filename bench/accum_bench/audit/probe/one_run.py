"""Lets the library's observer record a run that is left as it is, and says when it has enough."""

from __future__ import annotations

import math
import os
import time
from itertools import pairwise

import torch

from . import loops
from .halt import stop, write
from .patches import around
from .settings import RECORDS, mark, settings
from .shared import Observer, StepRecord
from .switches import uncompiled

# Further steps show what happens seldom or late. A real model has no time for any.
_CHEAP_S, _MOST_CHEAP_STEPS = 1.0, 512
_MOST_PASSES = 2048  # without a step
_MOST_SKIPPED = 30
_FOR_THE_OTHER_RANKS_S = 60


def install() -> None:
    around(torch, "compile")(uncompiled)  # a compiled graph is one node, whose terms are hidden
    _Run().observer.start()


class _Run:
    """Rank 0 decides when to stop. The others go on until they are killed."""

    def __init__(self) -> None:
        self.observer = Observer(self._on_step, self._on_pass)
        self._records = self._passes = self._skipped = self._k = 0
        self._times: list[float] = []
        self._last: StepRecord | None = None
        self._can_halt = False

    def _on_pass(self) -> None:
        self._passes += 1
        if self._passes > _MOST_PASSES:
            stop("stuck")

    def _on_step(self, record: StepRecord) -> None:
        self._records, self._passes, self._last = self._records + 1, 0, record
        self._skipped = self._skipped + 1 if record["was_skipped"] else 0
        write(f"0-{self._records}-{record['rank']}.pt", dict(record))
        if record["rank"]:
            return
        if record["optimizer"] == 0:
            self._times.append(time.monotonic())
            self._k = max(self._k, len(record["passes"]))
        if self._records == 1:
            self._can_halt = loops.call_after_the_loop(self._halt_unless_in_a_window)
        has_enough = self.observer.has_seen(settings().steps) and not self._goes_on(record)
        if has_enough or self._skipped >= _MOST_SKIPPED:
            self._halt()

    def _goes_on(self, record: StepRecord) -> bool:
        """To the step after an epoch's short last window if that is near, and while it is cheap."""
        given, times = settings(), self._times
        if not given.goes_on:
            return False
        step_s = min((end - start for start, end in pairwise(times[-6:])), default=math.inf)
        whole, rest = divmod(record["epoch_batches"] or 0, self._k or 1)
        if rest and (left := whole + 2 - len(times)) > 0 and left * step_s <= given.patience_s:
            return True
        is_cheap = times[-1] - times[0] + step_s < _CHEAP_S and len(times) < _MOST_CHEAP_STEPS
        return is_cheap and self._can_halt

    def _halt_unless_in_a_window(self) -> None:
        """A script may step on what is left after its loop."""
        mark("left_the_loop")
        if not self.observer.is_in_a_window():
            self._halt()

    def _halt(self) -> None:
        ranks, deadline = (
            self._last["ranks"] if self._last else 1,
            time.monotonic() + _FOR_THE_OTHER_RANKS_S,
        )
        folder = os.path.join(settings().folder, RECORDS)
        paths = [os.path.join(folder, f"0-{self._records}-{rank}.pt") for rank in range(ranks)]
        while not all(map(os.path.exists, paths)) and time.monotonic() < deadline:
            time.sleep(0.02)
        stop("done-0-1")
