"""Estimates from launches. Steps in one process are not independent, but fresh launches are."""

import math
from collections.abc import Mapping, Sequence
from statistics import stdev
from typing import NamedTuple

from scipy import stats


class Estimate(NamedTuple):
    """`low` and `high` bound a 95% interval, and are NaN with fewer than two launches."""

    value: float
    low: float
    high: float


def estimate(by_launch: Sequence[float]) -> Estimate:
    """The geometric mean, with Student's t interval on the logarithms."""
    if not by_launch:
        return Estimate(math.nan, math.nan, math.nan)
    value = float(stats.gmean(by_launch))
    if len(by_launch) < 2:
        return Estimate(value, math.nan, math.nan)
    logs = [math.log(each) for each in by_launch]
    spread = math.exp(stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs))
    return Estimate(value, value / spread, value * spread)


def mean_of(values: Sequence[float]) -> Estimate:
    """The arithmetic mean with Student's t interval, for values that may be negative."""
    value = sum(values) / len(values)
    if len(values) < 2:
        return Estimate(value, math.nan, math.nan)
    spread = float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    return Estimate(value, value - spread, value + spread)


def speed_up(seconds: Mapping[int, float], other_seconds: Mapping[int, float]) -> Estimate:
    """Paired by launch, so that what slowed a whole launch cancels."""
    return estimate([other_seconds[i] / seconds[i] for i in seconds if i in other_seconds])
