"""Whether a step got slower, given how much launches vary and how fast the machine was."""

import math
from statistics import fmean, geometric_mean, variance
from typing import Any

from scipy import stats

from accum_bench.compare.changes import Changes, Pairs
from accum_bench.report.wording import number, plural

_FALSE_ALARMS = 0.05  # for the whole comparison
_DRIFT_WORTH_SAYING = 1.05


def compare_speed(pairs: Pairs, threshold: float, changes: Changes) -> None:
    """On the logarithms of launch times. The variance is pooled, since launches are few."""
    logs = {name: [_logs(each) for each in pair] for name, pair in pairs.items()}
    if few := [name for name, sides in logs.items() if min(map(len, sides)) < 2]:
        changes.unjudged.append(
            f"the speed of {plural(len(few), 'configuration')}, which needs --repeats 2 or more"
        )
    if not (logs := {name: sides for name, sides in logs.items() if name not in few}):
        return
    samples = [side for sides in logs.values() for side in sides]
    freedom = sum(len(each) - 1 for each in samples)
    pooled = sum((len(each) - 1) * variance(each) for each in samples) / freedom
    critical, least = stats.t.isf(_FALSE_ALARMS / len(logs), freedom), math.log1p(threshold)
    drift = _drift([pairs[name] for name in logs])
    if abs(drift) > math.log(_DRIFT_WORTH_SAYING):
        changes.warnings.append(
            f"fixed work took {math.expm1(drift):+.0%} in NEW, so the machine's own speed "
            "differed. That much is not held against a step."
        )
    blind = []
    for name, (old, new) in logs.items():
        change = fmean(new) - fmean(old)
        noise = critical * math.sqrt(pooled * (1 / len(old) + 1 / len(new)))
        # Drift only ever excuses a change, so that its own noise cannot make one.
        own = min(abs(change), math.copysign(1, change) * (change - drift))
        if own > max(least, noise):
            before, after = (number(each.step_ms) for each in pairs[name])
            (changes.worse if change > 0 else changes.better).append(
                f"{name}: step {before} -> {after} ms ({math.expm1(change):+.0%})"
            )
        elif noise > least:
            blind.append(noise)
    if blind:
        changes.warnings.append(
            f"launches vary so much that a slowdown of up to {math.expm1(max(blind)):.0%} could "
            "go unseen. More --repeats would narrow that."
        )


def _logs(row: Any) -> list[float]:
    return [math.log(each) for each in row.seconds.values()]


def _drift(pairs: list[tuple[Any, Any]]) -> float:
    """The logarithm of the yardstick's time in NEW ÷ OLD, or 0 where there is none."""
    readings = [[getattr(row, "yardsticks", []) for row in pair] for pair in pairs]
    ratios = [geometric_mean(new) / geometric_mean(old) for old, new in readings if old and new]
    return fmean(map(math.log, ratios)) if ratios else 0.0
