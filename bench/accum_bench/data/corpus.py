"""A source of text, and a repeatable random sample of it."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from accum_bench.data.examples import Sample
from accum_bench.data.heads.labels import Census
from accum_bench.data.shapes import Shape
from accum_bench.data.values import Names


@dataclass
class Findings:
    """What reading all rows has shown."""

    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on which files were read
    shapes: Counter[Shape] = field(default_factory=Counter)
    unused: Names = field(default_factory=Names)
    largest_id: tuple[int, str] = (0, "")  # of ready ids, with its place
    labels: Census = field(default_factory=Census)


@dataclass(frozen=True)
class Corpus:
    name: str
    sha256: str
    rows_read: int
    sample: list[Sample]
    findings: Findings = field(default_factory=Findings)

    def remarks(self, unused_by_the_template: Iterable[str]) -> list[str]:
        """Sentences on the files that were read, and on all that is not trained on."""
        lists = {
            "Unused columns": self.findings.unused,
            "Unused by the tokenizer's chat template": unused_by_the_template,
        }
        named = (f"{what}: {', '.join(names)}." for what, names in lists.items() if names)
        return [*self.findings.notes, *named]


def draw(examples: Iterable[Sample], size: int) -> tuple[list[Sample], int]:
    """A shuffled sample and the number of examples. A larger sample starts with a smaller one."""
    keys, total = random.Random(0), 0

    def key(_: Sample) -> float:
        nonlocal total
        total += 1
        return keys.random()

    return heapq.nsmallest(size, iter(examples), key=key), total
