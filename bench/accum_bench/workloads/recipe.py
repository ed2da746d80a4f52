"""All that a rank needs to build a workload's model and batches."""

from pathlib import Path
from statistics import mean, pstdev
from typing import Any

from pydantic import BaseModel

from accum_bench.data.heads import SEQ2SEQ
from accum_bench.data.heads.rows import HeadRow
from accum_bench.data.rows import Row, window_rows
from accum_bench.suites.suite import BuiltinModel

Counts = tuple[float, ...]  # one for each term of the loss
RANDOM_PARTS = "the weights and constants of"  # a source that may differ between kinds of CPU


class _Recipe(BaseModel):
    keeps_dropout: bool = False  # which costs memory and time, but rules out any check


class TextRecipe(_Recipe):
    """A causal language model and its rows of tokens."""

    model: BuiltinModel | str
    max_length: int
    rows: list[Row]

    def counts(self, batch: int, window: int) -> list[Counts]:
        return [(row.targets,) for row in window_rows(self.rows, batch, window)]

    def at_its_largest(self) -> "TextRecipe":
        longest = max(self.rows, key=lambda row: (len(row.ids), row.targets))
        return self.model_copy(update={"rows": [longest]})


class HeadRecipe(_Recipe):
    """A model of transformers with any other head, and its rows."""

    model: str
    head: str
    settings: dict[str, Any]  # what the rows change in its config
    max_length: int
    rows: list[HeadRow]
    pads_left: bool = False

    def counts(self, batch: int, window: int) -> list[Counts]:
        return [(row.targets,) for row in window_rows(self.rows, batch, window)]

    def at_its_largest(self) -> "HeadRecipe":
        longest = max(self.rows, key=lambda row: (len(row.ids), row.targets))
        if self.head == SEQ2SEQ:  # the longest source and the longest target can meet in a batch
            labels = max((row.labels for row in self.rows), key=len)
            longest = HeadRow(longest.ids, labels, len(labels), len(longest.ids) + len(labels))
        return self.model_copy(update={"rows": [longest]})


class StoredRecipe(_Recipe):
    """Any other workload. Its weights and batches were made once, so every launch has the same."""

    source: str
    shape: BuiltinModel  # for a built-in task
    file: Path
    row_counts: dict[int, list[list[Counts]]]  # for each batch size, window and row
    batches_sha256: str = ""
    weights_sha256: str = ""
    only_the_largest: bool = False

    def counts(self, batch: int, window: int) -> list[Counts]:
        """A size that was not stored takes its rows from the start of the first that was."""
        counts = self.row_counts.get(batch, next(iter(self.row_counts.values())))[window]
        return [counts[row % len(counts)] for row in range(batch)]

    def at_its_largest(self) -> "StoredRecipe":
        return self.model_copy(update={"only_the_largest": True})


Recipe = HeadRecipe | TextRecipe | StoredRecipe


def with_dropout(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"keeps_dropout": True})


def most_ragged_window(recipe: Recipe, batch: int, steps: int) -> int:
    """The window to verify: equal counts in an easy one could pass a wrong weighting."""

    def spread(window: int) -> float:
        terms = zip(*recipe.counts(batch, window), strict=True)
        return sum(pstdev(counts) / (mean(counts) or 1) for counts in terms)

    return max(range(steps), key=spread)
