"""What the benchmark needs of a tokenizer, and one that needs no download."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple, Protocol

from accum_bench.data.chat_forms import calls_as_text, joined, tools_as_text
from accum_bench.data.examples import ASSISTANT, NO_TARGET, Chat, Example, Sample, Turn, texts_of
from accum_bench.data.shapes import OPTIONS
from accum_bench.data.values import Names

# The built-in tokenizer learns from this many examples, however many rows a run needs.
TOKENIZER_EXAMPLES = 2000

_PIECE = re.compile(r" ?[^\W\d_]+| ?\d{1,3}| ?[^\w\s]|_|\s+")
_END = 256  # the ids below it are bytes
# For the other heads. No text has these bytes, and models pad with the first two.
SEPARATOR, _MASK, _FIRST_OF_TEXT = 2, 3, 4


class Encoding(NamedTuple):
    ids: list[int]
    words: list[int | None]  # for each id, its word or text; None for the tokenizer's own marks
    is_cut: bool
    types: list[int] | None = None


class Tokenizer(Protocol):
    name: str
    size: int
    has_template: bool
    unused: Names  # what it found no place for in the chats so far
    marks: Collection[int]  # the ids that stand for no text
    mask_id: int | None
    pad_id: int | None

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and those of the completion with its end mark."""
        ...

    def encode_chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        """The ids, and as labels those of the trained turns."""
        ...

    def encode_texts(
        self, texts: Sequence[str], max_length: int, is_target: bool = False
    ) -> Encoding:
        """One text or a pair, with the marks that an encoder gets around them."""
        ...

    def encode_words(self, words: Sequence[str], max_length: int) -> Encoding: ...


def without_a_template(
    chat: Chat, tokenizer: Tokenizer, start: int = 0
) -> tuple[list[int], list[int]]:
    """Each turn is "role: content". `start` is how many ids the tokenizer puts before any text."""
    if chat.options:
        tokenizer.unused.add(OPTIONS)
    ids: list[int] = []
    labels: list[int] = []
    prompt = ""
    for turn in map(_with_reasoning, calls_as_text(tools_as_text(chat)).turns):
        prompt += f"{turn.role}: "
        if not (turn.role == ASSISTANT or turn.is_trained) or not turn.content.strip():
            prompt += f"{turn.content}\n"
            continue
        asked, answered = tokenizer.encode(Example(prompt, turn.content))
        asked, prompt = asked[start if ids else 0 :], ""
        ids += asked + answered
        labels += [NO_TARGET] * len(asked) + _labels(turn, answered, tokenizer)
    return ids, labels


def _with_reasoning(turn: Turn) -> Turn:
    if not turn.reasoning:
        return turn
    is_trained = turn.is_trained and not turn.parts
    return joined(Turn(turn.role, f"<think>{turn.reasoning}</think>", is_trained), turn)


def _labels(turn: Turn, ids: list[int], tokenizer: Tokenizer) -> list[int]:
    if turn.is_trained and not turn.parts:
        return ids

    def position(offset: int) -> int:
        """How many of the ids lie wholly before this character. The end mark ends the last."""
        if offset >= len(turn.content.rstrip()):
            return len(ids)
        before = tokenizer.encode(Example("", turn.content[:offset]))[1]
        return sum(1 for _ in takewhile(bool, map(eq, before, ids)))

    labels = [NO_TARGET] * len(ids)
    for first, last in (map(position, part) for part in turn.parts):
        labels[first:last] = ids[first:last]
    return labels


class WordTokenizer:
    """The text's commonest words get an id each; any other word is spelled in bytes."""

    name = "built-in (words, then bytes)"
    has_template = False
    marks: Collection[int] = range(_FIRST_OF_TEXT)
    mask_id: int | None = _MASK
    pad_id: int | None = 0

    def __init__(self, examples: Iterable[Sample], size: int) -> None:
        self.size = size
        self.unused = Names()
        pieces = Counter(
            p for example in examples for text in texts_of(example) for p in _PIECE.findall(text)
        )
        words = (piece for piece, _ in pieces.most_common() if len(piece.encode()) > 1)
        self._ids = dict(zip(words, range(_END + 1, size), strict=False))

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        return self._encode(example.prompt), [*self._encode(example.completion), _END % self.size]

    def encode_chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        return without_a_template(chat, self)

    def encode_texts(
        self, texts: Sequence[str], max_length: int, is_target: bool = False
    ) -> Encoding:
        return self.encode_words(texts, max_length)

    def encode_words(self, words: Sequence[str], max_length: int) -> Encoding:
        room = max(self.size - _FIRST_OF_TEXT, 1)
        pairs = [
            (_FIRST_OF_TEXT + (each - _FIRST_OF_TEXT) % room, number)
            for number, word in enumerate(words)
            for each in self._encode(word)
        ]
        kept = pairs[: max_length - 1]
        ids = [*(each for each, _ in kept), SEPARATOR]
        return Encoding(ids, [*(number for _, number in kept), None], len(pairs) > len(kept))

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in _PIECE.findall(text):
            if known := self._ids.get(piece):
                ids.append(known)
            else:
                ids += piece.encode()
        # In a toy vocabulary of under 257 ids, bytes share ids. Lengths stay real.
        return ids if self.size > _END else [each % self.size for each in ids]
