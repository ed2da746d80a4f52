"""How far each configuration's time moved between two runs, and how well that is known.

All figures are logarithms. A launch is the unit, since its steps are not independent.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[np.float64]

_FEWEST_OTHERS = 2  # with one, either of the two may have moved
_OUTLIER = 2  # standard deviations
_UNSEEN_WITHOUT_A_YARDSTICK = 2  # a machine's variance between runs ÷ that between launches


class Launches(NamedTuple):
    """One run's times, for configurations that took turns in the same launches."""

    seconds: Array  # by configuration, launch and window
    yardsticks: Array | None  # the mean logarithm in each launch


@dataclass(frozen=True)
class Noise:
    """Independent parts of an estimate's variance, as one launch on each side would have them."""

    parts: list[tuple[float, int]]  # each with its degrees of freedom for each further launch
    between_runs: float = 0.0  # what no number of launches averages out

    def margin(self, chance: float, old: int, new: int) -> float:
        """The error that is exceeded with this chance, by Welch and Satterthwaite."""
        variances = [variance * (1 / old + 1 / new) for variance, _ in self.parts]
        variances[0] += 2 * self.between_runs
        if not (total := sum(variances)):
            return 0.0
        shares = zip(variances, self.parts, strict=True)
        freedom = (old + new - 2) / sum((own / total) ** 2 / each for own, (_, each) in shares)
        return float(stats.t.isf(chance, freedom) * total**0.5)


class Shift(NamedTuple):
    on_the_clock: float
    own: float  # at the same speed of the machine
    noise: Noise
    against_others: float | None  # less the median of the other configurations of its launches
    noise_against_others: Noise

    @property
    def drift(self) -> float:
        return self.on_the_clock - self.own


def shifts_between(old: Launches, new: Launches, strategies: list[str]) -> list[Shift]:
    raw = [np.log(side.seconds.mean(axis=2)) for side in (old, new)]
    clock = raw[1].mean(axis=1) - raw[0].mean(axis=1)
    count = len(clock)
    steps = [np.log(_without_outliers(side.seconds).mean(axis=2)) for side in (old, new)]
    moved = steps[1].mean(axis=1) - steps[0].mean(axis=1)

    # What slows a whole launch is the machine's mood. The rest is each configuration's own noise.
    moods = [each.mean(axis=0) for each in raw]
    drift = 0.0
    unseen = _UNSEEN_WITHOUT_A_YARDSTICK
    if old.yardsticks is not None and new.yardsticks is not None:
        moods = [moods[0] - old.yardsticks, moods[1] - new.yardsticks]
        drift = new.yardsticks.mean() - old.yardsticks.mean()
        unseen = 0
    shared = float(_pooled_variance(moods))
    others = max(count - 1, 1)
    shifts = []
    for index, (rough, smooth) in enumerate(zip(_own_noise(raw), _own_noise(steps), strict=True)):
        # The strategy's other sizes would hide its slowdown, since they share it.
        rest = moved[np.array(strategies) != strategies[index]]
        if len(rest) < _FEWEST_OTHERS:
            rest = np.delete(moved, index)
        shifts.append(
            Shift(
                clock[index],
                clock[index] - drift,
                Noise([(shared, 1), (rough, others)], unseen * shared),
                moved[index] - np.median(rest) if len(rest) >= _FEWEST_OTHERS else None,
                # The median of the others errs too, and by more than their mean would.
                Noise([(smooth * count / others * (1 + 1.5 / max(len(rest), 1)), others)]),
            )
        )
    return shifts


def _own_noise(sides: list[Array]) -> Array:
    """Pooled over the configurations, since launches are few. A noisier one keeps its own."""
    variances = _pooled_variance([each - each.mean(axis=0) for each in sides])
    return np.maximum(variances, variances.mean())


def _pooled_variance(sides: list[Array]) -> Array:
    """Between launches, which are the last axis."""
    squares = sum(each.var(axis=-1) * each.shape[-1] for each in sides)
    return np.asarray(squares / sum(each.shape[-1] - 1 for each in sides))


def _without_outliers(seconds: Array) -> Array:
    """Takes out what slowed a whole turn on one window, and reins in a step that stands alone."""
    logs = np.log(seconds)
    usual = logs.mean(axis=1, keepdims=True)
    for _ in range(2):
        turns = np.median(logs - usual, axis=0, keepdims=True)
        usual = np.median(logs - turns, axis=1, keepdims=True)
    rest = logs - usual - turns
    limit = _OUTLIER * rest.std()
    return np.exp(usual + rest.clip(-limit, limit))
