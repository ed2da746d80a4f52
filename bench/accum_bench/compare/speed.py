"""Whether a step got slower, did not, or cannot be told from how much the launches vary."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from accum_bench.compare.changes import Changes, Pairs
from accum_bench.compare.shifts import Launches, Shift, shifts_between
from accum_bench.compare.sides import Row
from accum_bench.report.phrases import number

# The chances of a false alarm in the whole comparison, which add up to 5%.
_ALONE, _AGAINST_OTHERS = 0.01, 0.04
_MISSES = 0.05  # of a slowdown of twice the threshold; a larger one is missed less often
# For each unit that the yardstick loses on a busy machine, a step may lose this much more,
# and one configuration this much more than another.
_UNSEEN_DRIFT, _UNEVEN_DRIFT = 0.35, 0.2
_DRIFT_WORTH_SAYING = math.log(1.05)
_MOST_REPEATS = 50
_TWO_LAUNCHES = "The speed of these cannot be judged. Make both runs with --repeats 2 or more."


@dataclass(frozen=True)
class _Test:
    threshold: float
    configurations: int
    launches: tuple[int, int]
    is_same_software: bool

    @property
    def ruled_out(self) -> float:
        """The slowdown that a pass has to rule out."""
        return math.log1p(2 * self.threshold)

    def has_moved(self, shift: Shift, sign: int) -> bool:
        """Slower for a sign of 1, and faster for -1."""
        least, own, drift = math.log1p(self.threshold), sign * shift.own, sign * shift.drift
        chance = _ALONE + _AGAINST_OTHERS if shift.against_others is None else _ALONE
        noise = shift.noise.margin(chance / self.configurations, *self.launches)
        # The clock has to agree, so that a yardstick which moves alone makes no change.
        if own - _UNSEEN_DRIFT * max(0, drift) > max(noise, least) and own + drift > least / 2:
            return True
        if shift.against_others is None:
            return False
        gap, chance = sign * shift.against_others, _AGAINST_OTHERS / self.configurations
        noise = shift.noise_against_others.margin(chance, *self.launches)
        # A good part of the gap has to be its own, or it may be that the others got faster.
        return gap > max(noise, least + _UNEVEN_DRIFT * abs(drift)) and own > max(least, gap / 3)

    def at_most(self, shift: Shift) -> float:
        """The largest slowdown that the launches leave open."""
        # Another build of torch can slow the yardstick along with the step.
        hidden = max(0, shift.drift) if not self.is_same_software else 0
        hidden += _UNSEEN_DRIFT * max(0, -shift.drift)
        bounds = [
            shift.on_the_clock,
            shift.own + hidden + shift.noise.margin(_MISSES, *self.launches),
        ]
        if shift.against_others is not None:
            noise = shift.noise_against_others.margin(_MISSES, *self.launches)
            bounds.append(shift.against_others + noise)
        return max(bounds)

    def is_cleared(self, shift: Shift) -> bool:
        return shift.own <= math.log1p(self.threshold) and self.at_most(shift) <= self.ruled_out

    def repeats_for(self, shift: Shift) -> int | None:
        """With which unchanged code would pass four times in five, if launches vary as here."""
        for repeats in range(min(self.launches) + 1, _MOST_REPEATS + 1):
            luck = shift.noise.margin(0.2 / self.configurations, repeats, repeats)
            if luck <= math.log1p(self.threshold) and (
                luck + shift.noise.margin(_MISSES, repeats, repeats) <= self.ruled_out
            ):
                return repeats
        return None


def compare_speed(pairs: Pairs, threshold: float, is_same_software: bool, changes: Changes) -> None:
    groups = defaultdict[object, Pairs](dict)
    for name, (old, new) in pairs.items():
        if min(len(old.seconds), len(new.seconds)) > 1:
            groups[old.group][name] = old, new
        else:
            changes.cannot_tell(_TWO_LAUNCHES, name)
    drifts, unclear, repeats = [], [], []
    for group in groups.values():
        before, after = (_launches([pair[side] for pair in group.values()]) for side in (0, 1))
        launches = before.seconds.shape[1], after.seconds.shape[1]
        if min(launches) < 2:
            changes.cannot_tell(_TWO_LAUNCHES, *group)
            continue
        test = _Test(threshold, len(pairs), launches, is_same_software)
        shifts = shifts_between(before, after, [old.strategy for old, _ in group.values()])
        for (name, (old, new)), shift in zip(group.items(), shifts, strict=True):
            drifts.append(shift.drift)
            line = f"{name}: step {number(old.step_ms)} -> {number(new.step_ms)} ms"
            line += f" ({new.step_ms / old.step_ms - 1:+.0%})"
            if abs(shift.drift) > _DRIFT_WORTH_SAYING:
                line += f", or {math.expm1(shift.own):+.0%} at the same speed of the machine"
            if test.has_moved(shift, 1):
                changes.worse.append(line)
            elif not test.is_cleared(shift):
                unclear.append(f"{line}; it may be {math.expm1(test.at_most(shift)):+.0%}")
                repeats.append(test.repeats_for(shift))
            elif test.has_moved(shift, -1):
                changes.better.append(line)
    drift = fmean(drifts) if drifts else 0
    if abs(drift) > _DRIFT_WORTH_SAYING:
        changes.warnings.append(
            f"fixed work took {math.expm1(drift):+.0%} in NEW, so the machine's own speed differed."
        )
    if unclear:
        changes.cannot_tell(_advice(repeats, abs(drift) > math.log1p(threshold)), *unclear)


def _advice(repeats: list[int | None], has_drifted: bool) -> str:
    reason = "A slowdown of these is neither shown nor ruled out."
    if None in repeats:
        return (
            f"{reason} Launches vary too much for any likely --repeats to settle it. Use a quieter "
            "machine, more --steps, or a larger --threshold."
        )
    when = ", one right after the other, since fixed work took another time" if has_drifted else ""
    return f"{reason} Make both runs again with --repeats {max(filter(None, repeats))}{when}."


def _launches(rows: list[Row]) -> Launches:
    """Only those in which all rows were timed."""
    repeats = sorted(set.intersection(*(set(row.seconds) for row in rows)))
    seconds = np.array([[row.seconds[repeat] for repeat in repeats] for row in rows])
    readings = [[e for row in rows for e in row.yardsticks.get(repeat, ())] for repeat in repeats]
    if not all(readings):
        return Launches(seconds, None)
    return Launches(seconds, np.array([np.log(each).mean() for each in readings]))
