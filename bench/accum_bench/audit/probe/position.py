"""Where in its loop the script is. Every part of the probe reads this."""

from __future__ import annotations

import math
import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .settings import mark, settings

_OWN_FOLDER = os.path.dirname(__file__)


@dataclass
class Position:
    has_optimizer: bool = False
    steps: int = 0  # of the optimizer that stepped first
    step_s: float = math.inf  # the shortest of its last few
    in_forward: bool = False
    awaits_backward: bool = False
    running_pass: dict[str, Any] | None = None  # the backward pass that is being recorded
    in_loader: bool = False
    sample: int | None = None  # a key of the dataset's row that is being read
    collating: list[int] | None = None  # those of the rows that are being put together
    draws_in_scope: Counter[str] | None = None  # by place, in this forward pass or fetch
    sample_streams: dict[Any, Any] = field(default_factory=dict)
    has_distributed_sampler: bool = False
    late_noise: int = 0
    is_watched: bool = True  # whether this step may get a record
    unused_rows: int = 0  # of this step's forward passes that no gradient has come back to
    draws_indices: bool = False  # so that its data may have no epochs
    data_sizes: set[int] = field(default_factory=set)  # of what is shuffled or sliced by hand

    @property
    def is_past_inputs(self) -> bool:
        """A draw that comes after the model's inputs cannot be seen in their fingerprint."""
        return not self.in_loader and (self.awaits_backward or self.running_pass is not None)

    def note_draw(self) -> None:
        """For one that does not follow the row."""
        if self.is_past_inputs:
            mark("saw-late_draws")

    def note_data_size(self, size: int) -> None:
        if self.has_optimizer and not self.steps and size > settings().batch:
            self.data_sizes.add(size)

    def note_shuffle(self, size: int) -> None:
        """Rows that are shuffled anew for each step have no epochs."""
        if self.steps == 1 and size > 2 * settings().batch:
            self.data_sizes.discard(size)
        self.note_data_size(size)


position = Position()


@contextmanager
def being(**fields: Any) -> Iterator[None]:
    before = {name: getattr(position, name) for name in fields}
    vars(position).update(fields)
    try:
        yield
    finally:
        vars(position).update(before)


def frames_of_the_script() -> Iterator[FrameType]:
    """Those outside the probe and torch, the nearest first."""
    torch = sys.modules.get("torch")
    skipped = (_OWN_FOLDER, torch.__path__[0] + os.sep) if torch else (_OWN_FOLDER,)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(skipped):
            yield frame
        frame = frame.f_back


def place_of_call() -> str:
    frame = next(frames_of_the_script(), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def key_of(*parts: object) -> int:
    """The same in every process, unlike hash()."""
    return zlib.crc32(repr(parts).encode())


def rank_and_ranks() -> tuple[int, int]:
    dist = sys.modules["torch"].distributed
    running = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if running else (0, 1)
