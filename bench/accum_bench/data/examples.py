"""What a row of a file can be, before it is tokenized."""

from typing import NamedTuple

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
NO_TARGET = -100

_LEAST_OF_A_CHAT = 2**20  # characters that are kept, however low the limit of tokens


class Example(NamedTuple):
    """Only the completion is supervised. Plain text has an empty prompt."""

    prompt: str
    completion: str


class Unwanted(Example):
    """Stands for a row whose label or weight rules it out. It is empty, and so has no target."""


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON
    id: str = ""


class Turn(NamedTuple):
    role: str
    content: str
    train: bool | None = None  # with None, the role decides
    parts: tuple[tuple[int, int], ...] = ()  # if only these ranges of the content are trained on
    calls: tuple[Call, ...] = ()
    calls_as_text: str = ""  # for a template that has no form for them
    reasoning: str = ""
    tool: str = ""  # whose result this is
    call_id: str = ""

    @property
    def is_trained(self) -> bool:
        return self.role == ASSISTANT if self.train is None else self.train


class Chat(NamedTuple):
    """`place` is for errors that a tokenizer finds. `tools` and `options` are JSON, or empty."""

    turns: tuple[Turn, ...]
    place: str
    tools: str = ""
    options: str = ""  # for the template


class Tokens(NamedTuple):
    """`labels` are unshifted, with -100 where there is no target."""

    ids: list[int]
    labels: list[int]
    place: str

    @property
    def largest_id(self) -> int:
        return max(max(self.ids, default=0), max(self.labels, default=0))


Label = int | float | str


class Item(NamedTuple):
    """For any other head: one text or two, tagged words, a source and a target, or ready ids."""

    texts: tuple[str, ...]
    labels: tuple[Label | None, ...] | None
    ids: tuple[int, ...] = ()
    types: tuple[int, ...] = ()
    place: str = ""


Sample = Example | Chat | Tokens | Item


def texts_of(sample: Sample) -> tuple[str, ...]:
    if isinstance(sample, Chat):
        return (*(text for turn in sample.turns for text in _texts(turn)), sample.tools)
    if isinstance(sample, Item):
        return sample.texts
    return () if isinstance(sample, Tokens) else sample


def clipped(sample: Sample, tokens: int) -> Sample:
    """Without text far beyond a limit of tokens, so that long documents do not fill the memory."""
    characters = 128 * tokens
    if isinstance(sample, Tokens):
        return Tokens(sample.ids[: tokens + 1], sample.labels[: tokens + 1], sample.place)
    if isinstance(sample, Item):
        return sample._replace(texts=tuple(text[:characters] for text in sample.texts[:characters]))
    if isinstance(sample, Example):
        return type(sample)(sample.prompt[:characters], sample.completion[:characters])
    turns, room = [], max(characters, _LEAST_OF_A_CHAT)
    for turn in sample.turns:
        if len(turn.content) > characters:
            turn = turn._replace(content=turn.content[:characters])
        if len(turn.reasoning) > characters:
            turn = turn._replace(reasoning=turn.reasoning[:characters])
        turns.append(turn)
        # Reasoning does not count, since a template may drop it.
        if (room := room - len(turn.role) - len(turn.content) - len(turn.calls_as_text)) < 0:
            break
    return sample._replace(turns=tuple(turns))


def _texts(turn: Turn) -> tuple[str, ...]:
    return turn.role, turn.reasoning, turn.content, turn.calls_as_text
