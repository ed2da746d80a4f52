"""Whether a step got slower, given how much launches vary and how fast the machine was."""

import math
from collections import defaultdict
from statistics import fmean, variance
from typing import Any

from scipy import stats

from accum_bench.compare.changes import Changes, Pairs
from accum_bench.report.wording import number, plural

_FALSE_ALARMS = 0.05  # for the whole comparison
_UNSEEN_DRIFT = 0.25  # a busy machine slows a step more than it slows the yardstick
_DRIFT_WORTH_SAYING = math.log(1.05)


def compare_speed(pairs: Pairs, threshold: float, changes: Changes) -> None:
    """On the logarithms of launch times. The variance is pooled, since launches are few."""
    timed = {name: pair for name, pair in pairs.items() if all(len(e.seconds) > 1 for e in pair)}
    if few := len(pairs) - len(timed):
        changes.unjudged.append(
            f"the speed of {plural(few, 'configuration')}, which needs --repeats 2 or more"
        )
    if not timed:
        return
    logs = _without_the_machine(timed)
    samples = [side for sides in logs.values() for side in sides]
    freedom = sum(len(each) - 1 for each in samples)
    pooled = sum((len(each) - 1) * variance(each) for each in samples) / freedom
    critical, least = stats.t.isf(_FALSE_ALARMS / len(logs), freedom), math.log1p(threshold)
    blind, drifts = [], []
    for name, (old, new) in logs.items():
        before, after = (each.step_ms for each in pairs[name])
        own, on_the_clock = fmean(new) - fmean(old), math.log(after / before)
        drift = on_the_clock - own
        drifts.append(drift)
        noise = critical * math.sqrt(pooled * (1 / len(old) + 1 / len(new)))
        sign = math.copysign(1, own)
        limit = max(noise, least + _UNSEEN_DRIFT * max(0, sign * drift))
        # The clock has to agree, so that a yardstick which moves alone makes no change.
        if abs(own) > limit and sign * on_the_clock > least / 2:
            line = f"{name}: step {number(before)} -> {number(after)} ms"
            line += f" ({math.expm1(on_the_clock):+.0%})"
            if abs(drift) > _DRIFT_WORTH_SAYING:
                line += f", or {math.expm1(own):+.0%} at the same speed of the machine"
            (changes.worse if own > 0 else changes.better).append(line)
        elif noise > least:
            blind.append(noise)
    if abs(mean_drift := fmean(drifts)) > _DRIFT_WORTH_SAYING:
        changes.warnings.append(
            f"fixed work took {math.expm1(mean_drift):+.0%} in NEW, so the machine's own speed "
            "differed. That is allowed for."
        )
    if blind:
        changes.warnings.append(
            f"launches vary so much that a slowdown of up to {math.expm1(max(blind)):.0%} could "
            "go unseen. More --repeats would narrow that."
        )


def _without_the_machine(pairs: Pairs) -> dict[str, list[list[float]]]:
    """For each side, the logarithm of each launch's step ÷ its yardstick, where both have one."""
    readings = defaultdict[object, list[float]](list)
    measured = {name for name, pair in pairs.items() if all(map(_has_yardsticks, pair))}
    for name in measured:
        for side, row in enumerate(pairs[name]):
            for repeat, own in row.yardsticks.items():
                readings[side, _launch(row, repeat)] += map(math.log, own)
    return {
        name: [
            [
                math.log(seconds)
                - (fmean(readings[side, _launch(row, repeat)]) if name in measured else 0)
                for repeat, seconds in row.seconds.items()
            ]
            for side, row in enumerate(pair)
        ]
        for name, pair in pairs.items()
    }


def _has_yardsticks(row: Any) -> bool:
    return hasattr(row, "yardsticks") and all(row.yardsticks.values())


def _launch(row: Any, repeat: int) -> tuple[object, ...]:
    return row.device, row.ranks, row.parallel, repeat
