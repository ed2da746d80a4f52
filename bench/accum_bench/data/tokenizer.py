"""What the benchmark needs of a tokenizer, and one that needs no download."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from accum_bench.data.examples import ASSISTANT, Chat, Example, Sample, texts_of
from accum_bench.data.shapes import NO_TARGET

# The built-in tokenizer learns from this many examples, however many rows a run needs.
TOKENIZER_EXAMPLES = 2000

_PIECE = re.compile(r" ?[^\W\d_]+| ?\d{1,3}| ?[^\w\s]|_|\s+")
_END = 256  # the ids below it are bytes


class Tokenizer(Protocol):
    name: str
    size: int
    has_template: bool

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the completion with its end mark."""
        ...

    def encode_chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        """The ids, and as labels those of the assistant."""
        ...


def without_a_template(
    chat: Chat, tokenizer: Tokenizer, start: int = 0
) -> tuple[list[int], list[int]]:
    """Each turn is "role: content". `start` is how many ids the tokenizer puts before any text."""
    ids: list[int] = []
    labels: list[int] = []
    prompt = ""
    for role, content in chat.turns:
        prompt += f"{role}: "
        if role != ASSISTANT or not content.strip():
            prompt += f"{content}\n"
            continue
        asked, answered = tokenizer.encode(Example(prompt, content))
        asked, prompt = asked[start if ids else 0 :], ""
        ids += asked + answered
        labels += [NO_TARGET] * len(asked) + answered
    return ids, labels


class WordTokenizer:
    """The text's commonest words get an id each; any other word is spelled in bytes."""

    name = "built-in (words, then bytes)"
    has_template = False

    def __init__(self, examples: Iterable[Sample], size: int) -> None:
        self.size = size
        pieces = Counter(
            p for example in examples for text in texts_of(example) for p in _PIECE.findall(text)
        )
        words = (piece for piece, _ in pieces.most_common() if len(piece.encode()) > 1)
        self._ids = dict(zip(words, range(_END + 1, size), strict=False))

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        return self._encode(example.prompt), [*self._encode(example.completion), _END % self.size]

    def encode_chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        return without_a_template(chat, self)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in _PIECE.findall(text):
            if known := self._ids.get(piece):
                ids.append(known)
            else:
                ids += piece.encode()
        # In a toy vocabulary of under 257 ids, bytes share ids. Lengths stay real.
        return ids if self.size > _END else [each % self.size for each in ids]
