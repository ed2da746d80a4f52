"""Items as rows of tokens and labels."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from accum_bench.data.examples import NO_TARGET, Item, Sample
from accum_bench.data.heads import MASKED_LM, SEQ2SEQ, SEQUENCE, TOKEN
from accum_bench.data.heads.labels import Classes
from accum_bench.data.rows import Encoded
from accum_bench.data.tokenizer import Encoding, Tokenizer
from accum_bench.errors import InputError

_MASKED_SHARE = 0.15  # and of those 80% get the mask and 10% another token, as BERT's did


class HeadRow(NamedTuple):
    """`labels` are one for each id, the decoder's tokens, or those of the whole row."""

    ids: list[int]
    labels: list[int | float]
    targets: int  # the row's share of the loss's denominator
    tokens: int  # with the decoder's
    types: list[int] | None = None  # which of two texts each id is from


@dataclass(frozen=True)
class Encoder:
    head: str
    tokenizer: Tokenizer
    classes: Classes | None
    max_length: int

    def rows(self, items: Iterable[Sample], wanted: int) -> Encoded[HeadRow]:
        """Up to `wanted` rows. One without a text or a target is skipped."""
        rows: list[HeadRow] = []
        truncated = skipped = 0
        for row, is_cut in map(self.row, items):
            if not row.targets:
                skipped += 1
                continue
            rows.append(row)
            truncated += is_cut
            if len(rows) == wanted:
                break
        return Encoded(rows, truncated, skipped, 0)

    def row(self, item: Sample) -> tuple[HeadRow, bool]:
        """With whether it was cut."""
        assert isinstance(item, Item)
        encoding = self._input(item)
        ids, is_cut, labels = encoding.ids, encoding.is_cut, list[int | float]()
        if len(ids) > self.max_length or all(each is None for each in encoding.words):
            pass  # the tokenizer's own marks are all that there is
        elif self.head == SEQ2SEQ:
            target = self._target(item)
            labels, is_cut = [*target.ids], is_cut or target.is_cut
        elif self.head == MASKED_LM:
            ids, labels = self._masked(item, encoding)
        else:
            labels = self._classes(item, encoding)
        targets = sum(each != NO_TARGET for each in labels)
        targets = int(bool(labels)) if self.head == SEQUENCE else targets
        tokens = len(ids) + len(labels) * (self.head == SEQ2SEQ)
        return HeadRow(ids, labels, targets, tokens, encoding.types), is_cut

    def _input(self, item: Item) -> Encoding:
        if not item.texts:
            ids, marks = [*item.ids[: self.max_length]], self.tokenizer.marks
            is_cut = len(item.ids) > len(ids)
            if is_cut and self.head == SEQUENCE and item.ids[-1] in marks:
                ids[-1] = item.ids[-1]  # BART reads the class off the end mark
            words = [
                None if self.head == MASKED_LM and e in marks else n for n, e in enumerate(ids)
            ]
            return Encoding(ids, words, is_cut, [*item.types[: len(ids)]] or None)
        if self.head == TOKEN:
            return self.tokenizer.encode_words(item.texts, self.max_length)
        texts = item.texts[:1] if self.head == SEQ2SEQ else item.texts
        return self.tokenizer.encode_texts([each.strip() for each in texts], self.max_length)

    def _target(self, item: Item) -> Encoding:
        if item.labels is not None:
            ids = [each for each in item.labels if isinstance(each, int)]
            return Encoding(ids[: self.max_length], [], len(ids) > self.max_length)
        if not (text := item.texts[1].strip()):
            return Encoding([], [], False)
        return self.tokenizer.encode_texts([text], self.max_length, is_target=True)

    def _classes(self, item: Item, encoding: Encoding) -> list[int | float]:
        assert self.classes is not None
        if self.head == SEQUENCE:
            return self.classes.targets_of(item.labels)
        assert item.labels is not None
        return [  # a word's tag goes to its first token
            NO_TARGET if word in (None, before) else self.classes.id_of(item.labels[word or 0])
            for before, word in pairwise([None, *encoding.words])
        ]

    def _masked(self, item: Item, encoding: Encoding) -> tuple[list[int], list[int | float]]:
        ids = [*encoding.ids]
        if item.labels is not None:
            return ids, [each for each in item.labels[: len(ids)] if isinstance(each, int)]
        if (mask := self.tokenizer.mask_id) is None:
            raise InputError(
                f"{MASKED_LM} needs a mask token, and the tokenizer {self.tokenizer.name} has "
                "none. Pass a --tokenizer that has one."
            )
        draws = random.Random(repr(ids))  # the same in every run, wherever the row stands
        places = [n for n, word in enumerate(encoding.words) if word is not None]
        labels: list[int | float] = [NO_TARGET] * len(ids)
        for n in [n for n in places if draws.random() < _MASKED_SHARE] or [draws.choice(places)]:
            labels[n], other = ids[n], draws.randrange(self.tokenizer.size)
            other = mask if other in self.tokenizer.marks else other
            ids[n] = draws.choices([mask, other, ids[n]], [8, 1, 1])[0]
        return ids, labels
