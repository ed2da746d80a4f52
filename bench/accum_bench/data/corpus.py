"""A source of text, and a repeatable random sample of it."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Example(NamedTuple):
    """Only the completion is supervised. Plain text has an empty prompt."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Corpus:
    name: str
    sha256: str
    rows_read: int
    sample: list[Example]


def draw(examples: Iterable[Example], size: int) -> tuple[list[Example], int]:
    """A shuffled sample and the number of examples. A larger sample starts with a smaller one."""
    keys, total = random.Random(0), 0

    def key(_: Example) -> float:
        nonlocal total
        total += 1
        return keys.random()

    return heapq.nsmallest(size, iter(examples), key=key), total
