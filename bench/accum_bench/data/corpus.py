"""A source of text, and a repeatable random sample of it."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass

from accum_bench.data.examples import Sample


@dataclass(frozen=True)
class Corpus:
    name: str
    sha256: str
    rows_read: int
    sample: list[Sample]


def draw(examples: Iterable[Sample], size: int) -> tuple[list[Sample], int]:
    """A shuffled sample and the number of examples. A larger sample starts with a smaller one."""
    keys, total = random.Random(0), 0

    def key(_: Sample) -> float:
        nonlocal total
        total += 1
        return keys.random()

    return heapq.nsmallest(size, iter(examples), key=key), total
