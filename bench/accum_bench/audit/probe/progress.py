"""Which steps get a record, and how far the script runs.

The reference decides, and the auditor hands its choice to the accumulated run.
"""

from __future__ import annotations

import math
import time
from itertools import pairwise

from . import epochs, loops
from .halt import stop_when_done
from .position import position, rank_and_ranks
from .settings import NEAR_STEPS, mark, settings
from .windows import Window, windows

_MOST_STEPS_FOR_ONE = 10  # of a critic, for each of its generator's
# Further steps show what happens seldom or late. A real model has no time for any.
_CHEAP_S, _MOST_CHEAP_STEPS = 2.0, 512
_MOST_ODD_STEPS = 8

_times: list[float] = []  # of the first optimizer's steps
_can_halt = [False]


def is_planned(number: int) -> bool:
    """Whether a step is known to get a record before it begins."""
    given = settings()
    if number <= given.steps or not given.goes_on:
        return number <= given.steps
    if given.later_steps is not None:
        return number in given.later_steps
    return number.bit_count() == 1 or abs(number - _last_window()) <= 1


def is_recorded(window: Window) -> bool:
    """Also a window of another length than the first, and the one that follows it."""
    rows = sum(each["rows"] or 0 for one in window.passes for each in one["forwards"])
    window.usual_rows = window.usual_rows or rows
    number = window.steps + 1
    if position.is_watched and rows != window.usual_rows:
        window.odd_steps.append(number)
    is_odd = bool({number - 1, number} & set(window.odd_steps[:_MOST_ODD_STEPS]))
    return is_planned(number) or (is_odd and position.is_watched and settings().goes_on)


def after_a_step(window: Window) -> None:
    given = settings()
    if window.number == 0:
        _times.append(time.monotonic())
        gaps = (end - start for start, end in pairwise(_times[-6:]))
        position.step_s = min(gaps, default=math.inf)
        epochs.note_step()
        if window.steps == 2 and given.goes_on:
            _can_halt[0] = loops.call_after_the_loop(_halt_unless_in_a_window)
            _note_whether_the_length_is_read()
            if not (epochs.epoch() or position.draws_indices):
                position.data_sizes |= {n for n in loops.sizes_of_data() if n > 3 * given.batch}
    if window.steps >= given.steps and not (window.last_step or _goes_on(window)):
        window.last_step = window.steps
    _stop_if_enough()
    # On the way to a distant end of the epoch, nothing is looked at.
    numbers = [each.steps + 1 for each in windows()]
    is_distant = min(numbers) > _MOST_CHEAP_STEPS
    position.is_watched = not is_distant or any(map(is_planned, numbers))


def _goes_on(window: Window) -> bool:
    given = settings()
    if not given.goes_on:
        return False
    if window.steps in window.odd_steps[:_MOST_ODD_STEPS]:
        return True
    if given.later_steps is not None:
        return window.steps < given.last_step
    if window.number != 0:
        return not any(each.last_step for each in windows() if each.number == 0)
    left, has_a_loader = _last_window() + 1 - window.steps, "loader" in epochs.epoch()
    is_ahead = left > 0 and (_has_a_remainder() or (has_a_loader and _can_halt[0]))
    if is_ahead and left <= NEAR_STEPS:
        return True
    if rank_and_ranks()[1] > 1 or given.skipped_batches:  # ranks would read the clock differently
        return False
    patience = _CHEAP_S if given.may_shorten and has_a_loader else given.patience_s
    if is_ahead and left * position.step_s <= patience:
        return True
    is_cheap = (
        _times[-1] - _times[0] + position.step_s < _CHEAP_S and window.steps < _MOST_CHEAP_STEPS
    )
    return is_cheap and _can_halt[0]


def _last_window() -> int:
    """The number of the step that gets the first epoch's last rows, or 0 if that is unknown."""
    epoch = epochs.epoch()
    if epoch.get("batches"):
        return -(-epoch["batches"] // epoch["pace"])
    return -(-(epoch.get("rows") or 0) // settings().batch)


def _has_a_remainder() -> bool:
    epoch = epochs.epoch()
    left = (epoch.get("batches") or 0) % epoch.get("pace", 1)
    return bool(left or (epoch.get("rows") or 0) % settings().batch)


def _note_whether_the_length_is_read() -> None:
    given, epoch = settings(), epochs.epoch()
    if given.skipped_batches and epoch.get("rows") and epoch["batches"]:
        batches = epoch["batches"] + given.skipped_batches
        steps = batches // epoch["pace"]
        numbers = {epoch["rows"], batches - 1, batches, steps, steps + 1, steps * epoch["pace"]}
        if loops.reads_the_length(epoch["rows"], numbers):
            mark("reads_the_length")


def _halt_unless_in_a_window() -> None:
    """A script may step on what is left after its loop."""
    mark("left_the_loop")
    if not any(each.steps and each.passes for each in windows()):
        stop_when_done()


def _stop_if_enough() -> None:
    """An optimizer that has not stepped is waited for, unless another has its parameters."""
    stepped = [each for each in windows() if each.steps]
    taken = {id(p) for each in stepped for p in each.parameters().values()}
    idle = [each for each in windows() if set(map(id, each.parameters().values())) - taken]
    patience = (_MOST_STEPS_FOR_ONE - 1) * settings().steps
    has_waited = any(each.last_step and each.steps >= each.last_step + patience for each in stepped)
    if has_waited or (not idle and all(each.last_step for each in stepped)):
        if idle:
            mark("idle_optimizer")
        stop_when_done()
