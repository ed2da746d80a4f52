"""Which columns of a row are its prompt, its completion, its chat or its tokens."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from accum_bench.data.examples import ASSISTANT, Chat, Example, Sample, Tokens, Turn
from accum_bench.errors import InputError, unknown

# A number in a text field is kept as it was written. NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
NO_TARGET = -100

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys([ASSISTANT, "gpt", "chatgpt", "bot", "model", "function_call"], ASSISTANT),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}


class Shape(NamedTuple):
    """The last required column is the supervised one."""

    kind: Literal["text", "chat", "tokens"]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


# Of several that fit a row, the first counts.
_SHAPES = (
    Shape("text", ("prompt", "completion")),
    Shape("text", ("question", "answer")),
    Shape("text", ("instruction", "output"), ("input",)),
    Shape("chat", ("messages",)),
    Shape("chat", ("conversations",)),
    Shape("tokens", ("input_ids",), ("labels", "attention_mask")),
    Shape("text", ("text",)),
)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return "_".join(name.lower().split())


@dataclass(frozen=True)
class Columns:
    """The user's own names. With none, the usual shapes are looked for."""

    prompt: tuple[str, ...] = ()
    completion: str | None = None
    text: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.prompt and not self.completion:
            raise InputError("--prompt-column needs --completion-column.")
        if sum(map(bool, (self.completion, self.text, self.messages))) > 1:
            raise InputError("Give one of --completion-column, --text-column, --messages-column.")

    @property
    def are_named(self) -> bool:
        return self.shapes != _SHAPES

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        if not (last := self.completion or self.text or self.messages):
            return _SHAPES
        names = tuple(map(plain_name, (*self.prompt, last)))
        if self.completion and not self.prompt:  # the prompt then has one of the usual names
            usual = [each for each in _SHAPES if each.kind == "text" and len(each.required) > 1]
            return tuple(each._replace(required=(each.required[0], *names)) for each in usual)
        return (Shape("chat" if self.messages else "text", names),)

    @cached_property
    def wanted(self) -> set[str]:
        return {name for shape in self.shapes for name in (*shape.required, *shape.optional)}

    def fit(self, names: Iterable[str]) -> Shape | None:
        plain = set(map(plain_name, names))
        return next((shape for shape in self.shapes if plain.issuperset(shape.required)), None)

    def mismatch(self, names: Iterable[str]) -> str:
        found = [plain_name(name)[:40] for name in names][:30]
        if self.are_named and len(self.shapes) == 1:
            absent = next(name for name in self.shapes[0].required if name not in found)
            return unknown("column", absent, found)
        return (
            f"has the fields {sorted(found)}. Expected one of: "
            f"{'; '.join(' + '.join(shape.required) for shape in self.shapes)}. Name others with "
            "--prompt-column and --completion-column, --text-column or --messages-column."
        )


def sample_of(fields: dict[str, Any], columns: Columns, place: str) -> tuple[Shape, Sample]:
    """Raises a ValueError that says what is wrong with the row."""
    row: dict[str, Any] = {}
    for given, value in fields.items():
        if (name := plain_name(given)) in row and name in columns.wanted:
            raise ValueError(f"two fields are called {name!r}.")
        row[name] = value
    # A table that joins two shapes has empty cells under the other's columns.
    filled = (name for name, value in row.items() if value not in (None, ""))
    if (shape := columns.fit(row)) is None:
        raise ValueError(columns.mismatch(fields))
    if all(row[name] in (None, "") for name in shape.required):
        shape = columns.fit(filled) or shape
    *prompts, last = shape.required
    if shape.kind == "tokens":
        return shape, _tokens(row, place)
    if shape.kind == "chat":
        return shape, Chat(_turns(row, last), place)
    if prompts and all(isinstance(row[name], list) for name in shape.required):
        return shape, Chat(tuple(t for name in shape.required for t in _turns(row, name)), place)
    parts = (_text(row.get(name), name) for name in (*prompts, *shape.optional))
    return shape, Example("".join(f"{part}\n" for part in parts if part), _text(row[last], last))


def _text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"the field {name!r} holds a {type(value).__name__}, not text.")
    # Half of an escaped emoji is valid JSON, but no tokenizer takes it.
    return value if value.isascii() else value.encode(errors="replace").decode()


def _list(row: dict[str, Any], name: str) -> list[Any]:
    """In a table, a list is written as JSON."""
    value = row.get(name)
    try:
        value = DECODER.decode(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"the field {name!r} holds text that is not a JSON list.") from None
    if value not in (None, "") and not isinstance(value, list):
        raise ValueError(f"the field {name!r} holds no list.")
    return value or []


def _turns(row: dict[str, Any], name: str) -> tuple[Turn, ...]:
    turns = []
    for number, given in enumerate(_list(row, name), start=1):
        turn = {plain_name(k): v for k, v in given.items()} if isinstance(given, dict) else {}
        role = turn.get("role") or turn.get("from")
        if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls"}:
            raise ValueError(
                f"turn {number} of {name!r} needs role and content, or from and value."
            )
        if plain_name(role) not in _ROLES:
            raise ValueError(f"turn {number}: {unknown('role', role[:40], _ROLES)}")
        content = turn.get("content") or turn.get("value")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and "text" in part for part in content):
                raise ValueError(f"turn {number} of {name!r} has a part that is not text.")
            content = "".join(_text(part["text"], name) for part in content)
        turns.append(Turn(_ROLES[plain_name(role)], _text(content, name)))
    return tuple(turns)


def _tokens(row: dict[str, Any], place: str) -> Tokens:
    ids = _numbers(row, "input_ids")
    labels, mask = (_numbers(row, name) for name in ("labels", "attention_mask"))
    for name, values in (("labels", labels), ("attention_mask", mask)):
        if values and len(values) != len(ids):
            raise ValueError(f"{len(ids)} input_ids, but {len(values)} in {name}.")
    if any(each < 0 for each in ids) or any(each < 0 and each != NO_TARGET for each in labels):
        raise ValueError(f"an id is negative. Only a label may be, and then {NO_TARGET}.")
    real = [place for place in range(len(ids)) if not mask or mask[place]]
    return Tokens([ids[n] for n in real], [(labels or ids)[n] for n in real], place)


def _numbers(row: dict[str, Any], name: str) -> list[int]:
    values = _list(row, name)
    try:
        return [int(str(each)) for each in values]
    except ValueError:
        raise ValueError(f"the field {name!r} holds something other than whole numbers.") from None
