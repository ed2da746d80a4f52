"""What the benchmark needs of a tokenizer, and one that needs no download."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from accum_bench.data.corpus import Example

_PIECE = re.compile(r" ?[^\W\d_]+| ?\d{1,3}| ?[^\w\s]|_|\s+")
_END = 256  # the ids below it are bytes


class Tokenizer(Protocol):
    name: str
    size: int

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the completion with its end mark."""
        ...


class WordTokenizer:
    """The text's commonest words get an id each; any other word is spelled in bytes."""

    name = "built-in (words, then bytes)"

    def __init__(self, examples: Iterable[Example], size: int) -> None:
        self.size = size
        pieces = Counter(
            p for example in examples for text in example for p in _PIECE.findall(text)
        )
        words = (piece for piece, _ in pieces.most_common() if len(piece.encode()) > 1)
        self._ids = dict(zip(words, range(_END + 1, size), strict=False))

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        return self._encode(example.prompt), [*self._encode(example.completion), _END % self.size]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in _PIECE.findall(text):
            ids.extend([self._ids[piece]] if piece in self._ids else piece.encode())
        # In a toy vocabulary of under 257 ids, bytes share ids. Lengths stay real.
        return [each % self.size for each in ids]
