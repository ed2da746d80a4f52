"""What a row of a file can be, before it is tokenized."""

from typing import NamedTuple

ASSISTANT = "assistant"


class Example(NamedTuple):
    """Only the completion is supervised. Plain text has an empty prompt."""

    prompt: str
    completion: str


class Turn(NamedTuple):
    role: str
    content: str


class Chat(NamedTuple):
    """Only the assistant is supervised. `place` is for errors that a tokenizer finds."""

    turns: tuple[Turn, ...]
    place: str


class Tokens(NamedTuple):
    """`labels` are unshifted, with -100 where there is no target."""

    ids: list[int]
    labels: list[int]
    place: str


Sample = Example | Chat | Tokens


def texts_of(sample: Sample) -> tuple[str, ...]:
    if isinstance(sample, Chat):
        return tuple(text for turn in sample.turns for text in turn)
    return () if isinstance(sample, Tokens) else sample


def clipped(sample: Sample, tokens: int) -> Sample:
    """Without text far beyond a limit of tokens, so that long documents do not fill the memory."""
    characters = 128 * tokens
    if isinstance(sample, Tokens):
        return Tokens(sample.ids[: tokens + 1], sample.labels[: tokens + 1], sample.place)
    if isinstance(sample, Chat):
        turns = (Turn(role, content[:characters]) for role, content in sample.turns)
        return Chat(tuple(turns), sample.place)
    return Example(sample.prompt[:characters], sample.completion[:characters])
