"""Halts the script once it has made its steps, before it can go on to save."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import NoReturn

from .position import rank_and_ranks
from .settings import mark, settings
from .windows import windows

_MOST_STEPS_FOR_ONE = 10  # of a critic, for each of its generator's


def stop_if_enough(*, at_a_new_window: bool) -> None:
    """An optimizer that has not stepped yet gets until another would start a step too many."""
    wanted, steps = settings().steps, [each.steps for each in windows()]
    if not any(steps):
        return
    if at_a_new_window:
        is_enough = max(steps) > wanted and all(each >= wanted for each in steps if each)
    else:
        is_enough = min(steps) >= wanted
    if is_enough or max(steps) >= _MOST_STEPS_FOR_ONE * wanted:
        stop("done-{}-{}".format(*rank_and_ranks()))


def stop(reason: str) -> NoReturn:
    """Waits to be killed: an exit would run `finally` blocks, and break the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    mark(reason)
    while True:
        time.sleep(60)
