"""Short rows joined into long ones, as the turns of a conversation are."""

import math
import random
from itertools import cycle
from statistics import NormalDist

from accum_bench.data.rows import Row

_SPREAD = 0.8  # of the lengths' logarithms


def joined(rows: list[Row], median: int, max_length: int, batch: int, steps: int) -> list[Row]:
    """Every window has the same log-normal lengths, in another order. Prompts stay unsupervised."""
    normal = NormalDist(math.log(median), _SPREAD)
    quantiles = (math.exp(normal.inv_cdf((n + 0.5) / batch)) for n in range(batch))
    lengths = [min(max_length, round(each)) for each in quantiles]
    shuffler, turns, found = random.Random(0), cycle(rows), []
    for length in (each for _ in range(steps) for each in shuffler.sample(lengths, batch)):
        first = next(turns)
        ids, labels = list(first.ids), first.all_labels
        while len(ids) < length:
            ids, labels = ids + (turn := next(turns)).ids, labels + turn.all_labels
        found.append(
            Row(ids, first.first_target, labels).part(0, max(length, first.first_target + 1))
        )
    return found
