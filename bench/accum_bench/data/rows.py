"""Tokenized rows, and which of them make up each window."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from accum_bench.data.examples import NO_TARGET, Chat, Item, Sample, Tokens, Unwanted
from accum_bench.data.tokenizer import Tokenizer

AnyRow = TypeVar("AnyRow")


class Row(NamedTuple):
    """Without `labels`, every token from `first_target` on is a target."""

    ids: list[int]
    first_target: int
    labels: list[int] | None = None

    @property
    def targets(self) -> int:
        if self.labels is not None:
            return sum(each != NO_TARGET for each in self.labels[self.first_target :])
        return max(0, len(self.ids) - self.first_target)

    @property
    def all_labels(self) -> list[int]:
        return [NO_TARGET] * self.first_target + (self.labels or self.ids)[self.first_target :]

    def part(self, start: int, end: int) -> "Row":
        labels = None if self.labels is None else self.labels[start:end]
        return Row(self.ids[start:end], self.first_target - start, labels)


@dataclass(frozen=True)
class Encoded(Generic[AnyRow]):
    rows: list[AnyRow]
    truncated: int
    skipped: int
    unwanted: int  # those of the skipped that a label or a weight rules out


def encode(
    examples: Iterable[Sample], tokenizer: Tokenizer, max_length: int, wanted: int
) -> Encoded[Row]:
    """Up to `wanted` rows. One with no completion, or whose prompt fills the limit, is skipped."""
    rows: list[Row] = []
    truncated = skipped = unwanted = 0
    for example in examples:
        whole = row_of(example, tokenizer)
        if not (row := whole.part(0, max_length)).targets:
            skipped += 1
            unwanted += isinstance(example, Unwanted)
            continue
        rows.append(row)
        truncated += len(whole.ids) > max_length
        if len(rows) == wanted:
            break
    return Encoded(rows, truncated, skipped, unwanted)


def row_of(sample: Sample, tokenizer: Tokenizer) -> Row:
    """Nothing predicts the first token, so it is never a target."""
    if isinstance(sample, Chat | Tokens):
        ids, labels = tokenizer.encode_chat(sample) if isinstance(sample, Chat) else sample[:2]
        first = next((n for n in range(1, len(ids)) if labels[n] != NO_TARGET), len(ids))
        return Row(ids, first, None if labels[first:] == ids[first:] else labels)
    assert not isinstance(sample, Item)
    prompt, completion = tokenizer.encode(sample)
    ids = prompt + completion
    return Row(ids, max(len(prompt), 1) if sample.completion.strip() else len(ids))


def window_rows(rows: list[AnyRow], batch: int, window: int) -> list[AnyRow]:
    """The rows of one optimizer step. A short file is used again from its start."""
    return [rows[(window * batch + offset) % len(rows)] for offset in range(batch)]


def deal(rows: list[AnyRow], ranks: int) -> list[list[AnyRow]]:
    """Each rank's rows, taken in turn as DistributedSampler does, but with none repeated."""
    return [rows[rank::ranks] for rank in range(ranks)]
