"""Halts the script once it has made its steps, before it can go on to save."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any, NoReturn

import torch

from . import epochs, schedulers
from .files.downloads import keep_other_entries
from .position import position, rank_and_ranks
from .settings import RECORDS, SUMMARY, mark, settings
from .windows import stepped


def write(name: str, record: dict[str, Any]) -> None:
    unfinished = os.path.join(settings().folder, RECORDS, f"{name}-{os.getpid()}.part")
    torch.save(record, unfinished)
    os.replace(unfinished, os.path.join(settings().folder, RECORDS, name))


def write_summary(runs_ahead: bool = True) -> None:
    """Every step's settings, also of those without a record, and the rates of the steps to come."""
    if stepped and rank_and_ranks()[0] == 0:
        curves = {each.number: schedulers.curves(each, runs_ahead) for each in stepped}
        epoch = epochs.epoch() | {"step_s": position.step_s}
        write(SUMMARY, {"curves": curves, "steps": stepped[0].steps, "epoch": epoch})


def stop_when_done() -> NoReturn:
    if settings().goes_on and not settings().skipped_batches:
        epochs.measure_stream()
    write_summary()
    stop("done-{}-{}".format(*rank_and_ranks()))


def stop(reason: str) -> NoReturn:
    """Waits to be killed: an exit would run `finally` blocks, and break the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    keep_other_entries()
    mark(reason)
    while True:
        time.sleep(60)
