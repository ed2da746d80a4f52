"""Tokenized rows, and which of them make up each window."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from accum_bench.data.corpus import Example
from accum_bench.data.tokenizer import Tokenizer


class Row(NamedTuple):
    ids: list[int]
    first_target: int

    @property
    def targets(self) -> int:
        return max(0, len(self.ids) - self.first_target)


@dataclass(frozen=True)
class Encoded:
    rows: list[Row]
    truncated: int
    skipped: int


def encode(
    examples: Iterable[Example], tokenizer: Tokenizer, max_length: int, wanted: int
) -> Encoded:
    """Up to `wanted` rows. One with no completion, or whose prompt fills the limit, is skipped."""
    rows: list[Row] = []
    truncated = skipped = 0
    for example in examples:
        prompt, completion = tokenizer.encode(example)
        # Nothing predicts the first token, so it is never a target.
        row = Row((prompt + completion)[:max_length], max(len(prompt), 1))
        if not (row.targets and example.completion.strip()):
            skipped += 1
            continue
        rows.append(row)
        truncated += len(prompt) + len(completion) > max_length
        if len(rows) == wanted:
            break
    return Encoded(rows, truncated, skipped)


def window_rows(rows: list[Row], batch: int, window: int) -> list[Row]:
    """The rows of one optimizer step. A short file is used again from its start."""
    return [rows[(window * batch + offset) % len(rows)] for offset in range(batch)]


def deal(rows: list[Row], ranks: int) -> list[list[Row]]:
    """Each rank's rows, taken in turn as DistributedSampler does, but with none repeated."""
    return [rows[rank::ranks] for rank in range(ranks)]
