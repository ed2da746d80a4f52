"""A row's fields as samples, with every column that changes what is trained."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from accum_bench.data import shapes
from accum_bench.data.chat_columns import chat_of, context_of, has_history
from accum_bench.data.examples import ASSISTANT, SYSTEM, USER, Example, Sample, Turn, Unwanted
from accum_bench.data.ready_ids import sequences_in
from accum_bench.data.shapes import Columns, Shape
from accum_bench.data.turns import turns_in
from accum_bench.data.values import (
    Fields,
    Names,
    boolean_in,
    decoded,
    is_empty,
    is_missing,
    list_in,
    object_in,
    plain_name,
    switch_in,
    take,
    text_in,
)

_UNWANTED = Unwanted("", "")


def samples_of(
    fields: Fields, columns: Columns, place: str, unused: Names, is_binary: Callable[[str], bool]
) -> Iterator[tuple[Shape, Sample]]:
    """Raises a ValueError that says what is wrong with the row."""
    names, shape = layout(tuple(fields), columns)
    row = {name: fields[given] for name, given in names.items()}
    if shape is None:
        if (nest := next((name for name in shapes.NESTS if name in row), None)) is None:
            raise ValueError(columns.mismatch(fields))
        for inner in list_in(row.pop(nest), nest):
            yield from samples_of(row | object_in(inner), columns, place, unused, is_binary)
        return
    shape = _filled_shape(row, shape, columns)
    own = {name: row.pop(name, None) for name in (*shape.required, *shape.optional)}
    if row and not columns.are_named:
        _require_text_alone(row, shape)
    is_wanted = not shape.optional or _is_wanted(own, is_binary)
    samples: list[Sample]
    if shape.kind == "tokens":
        samples = [*sequences_in(own, place)]
    else:
        samples = [_text_or_chat(own, row.get("rejected"), shape, place, unused)]
    left = row | own
    for name in filter(left.__contains__, names):
        # A column of another shape is empty where a table joins two.
        is_foreign = name and name not in columns.wanted and name not in shape.optional
        if is_foreign or not is_empty(left[name]):
            unused.add(names[name])
    for sample in samples:
        yield shape, sample if is_wanted else _UNWANTED


@lru_cache(maxsize=256)
def layout(given: tuple[str, ...], columns: Columns) -> tuple[dict[str, str], Shape | None]:
    """Each plain name with the file's own, and the shape that they fit."""
    names: dict[str, str] = {}
    for each in given:
        if (name := plain_name(each)) in names and name in columns.wanted:
            raise ValueError(f"two fields are called {name!r}.")
        names[name] = each
    return names, columns.fit(names)


def _filled_shape(row: Fields, shape: Shape, columns: Columns) -> Shape:
    """A table that joins two shapes has empty cells under the other's columns."""
    first, last = shape.required[0], shape.required[-1]
    if is_missing(row[last]):
        other = columns.fit(name for name, value in row.items() if not is_missing(value))
        if other and (other.required[0] == first or is_missing(row[first])):
            shape = other
    # As in TRL, ids count before the text that they were made from. Its verdict still holds.
    if shape.kind != "tokens" and not columns.are_named and not is_empty(row.get("input_ids")):
        verdicts = (name for name in shape.optional if name in shapes.VERDICTS)
        ids = shapes.READY_IDS._replace(optional=(*shapes.READY_IDS.optional, *verdicts))
        return shapes.narrowed(ids, row.__contains__)
    return shape


def _require_text_alone(left: Fields, shape: Shape) -> None:
    for name, value in left.items():
        if name in shapes.MASKS and isinstance(decoded(value), list) and not is_empty(value):
            raise ValueError(
                f"{name!r} masks tokens, but the row has no input_ids. Add them, or remove the "
                "field. In a chat, a turn with weight 0 is not trained on."
            )
        if name in shapes.MEDIA and shape.kind == "chat" and not is_empty(value):
            raise ValueError(
                f"the chat comes with {name!r}, but only text can be trained on. To use its text "
                f"alone, pass --messages-column {shape.required[0]}."
            )


def _is_wanted(row: Fields, is_binary: Callable[[str], bool]) -> bool:
    """False for a row of weight 0, and for a reply that is labelled as a bad one."""
    votes = []
    for name in shapes.ROW_WEIGHTS:
        try:
            if not is_empty(value := row.pop(name, None)):
                votes.append(switch_in(value, name))
        except ValueError as error:
            raise ValueError(
                f"{error} If it is no weight of the loss, rename it, or name the columns to use."
            ) from None
    for name in shapes.VERDICTS:
        if (verdict := boolean_in(row.get(name))) is not None and is_binary(name):
            votes.append(verdict)
            del row[name]
    return all(votes)


def _text_or_chat(row: Fields, rejected: Any, shape: Shape, place: str, unused: Names) -> Sample:
    *prompts, last = shape.required
    asked = {name: row[name] for name in prompts}
    reply = row.pop(last)
    for name in asked:
        row.pop(name, None)
    if shape.kind == "chat":
        turns = turns_in(reply, last, unused)
        if turns and turns[-1].role != ASSISTANT and (chosen := take(row, "chosen")[1]):
            turns = _untrained(turns) + _as_turns(chosen, "chosen", ASSISTANT, unused)
        return chat_of(turns, row, place, unused)
    rejected = row.get("rejected", rejected)
    if last == "answers" or (last == "answer" and _lists_answers(reply)):
        reply = _first_answer(reply)
    elif last == "preferred_output" and (request := object_in(asked.get("input"))):
        asked = {"input": request.pop("messages", None)}
        row |= {name: request.pop(name) for name in shapes.TOOLS if name in request}
        for name in request:
            unused.add(f"input.{name}")
    # After a prompt in plain text, a completion in text is text, even if it reads as messages.
    has_turns = last == "chosen" or (bool(prompts) and not isinstance(reply, str))
    if (has_turns and _holds_turns(reply)) or any(map(_holds_turns, asked.values())):
        before = [t for name, value in asked.items() for t in _as_turns(value, name, USER, unused)]
        after = _as_turns(reply, last, ASSISTANT, unused)
        if last == "chosen" and len(before) == 1 and after and after[0].role in (SYSTEM, USER):
            row |= {} if before[0] in after else asked  # the chosen chat has a prompt of its own
            before = []
        return chat_of(_prompt_and_reply(before, after, rejected), row, place, unused)
    completion = text_in(reply, last)
    parts = [text_in(value, name) for name, value in asked.items()]
    if row:
        parts.append(text_in(row.pop("input", None), "input"))
        for name in ("context", *shapes.SYSTEM_PROMPTS) if prompts == ["prompt"] else ():
            if isinstance(row.get(name), str) and row[name].strip() in parts[0]:
                del row[name]  # the prompt was made from it
        parts.insert(len(parts) if "instruction" in asked else 0, context_of(row))
        has_more = any(not is_empty(row.get(n)) for n in (*shapes.SYSTEM_PROMPTS, *shapes.TOOLS))
        if prompts and (has_more or has_history(row)):
            question = Turn(USER, "\n".join(filter(None, parts)))
            return chat_of([question, Turn(ASSISTANT, completion)], row, place, unused)
    prompt = "".join(f"{part}\n" for part in parts if part)
    if not prompts and last == "chosen" and isinstance(rejected, str):
        # The prompt is what both replies start with, up to a space.
        shared = max(os.path.commonprefix([completion, rejected]).rfind(" "), 0)  # noqa: RUF071
        return Example(prompt + completion[:shared], completion[shared:])
    return Example(prompt, completion)


def _holds_turns(value: Any) -> bool:
    """Text counts only if it is plainly messages in JSON, since a reply may be JSON itself."""
    if not isinstance(value, str):
        return isinstance(value, list) or "role" in (keys := object_in(value)) or "from" in keys
    if not isinstance(items := decoded(value), list) or not items:
        return False
    keys_of = (object_in(each).keys() for each in items)
    return all(
        keys >= {"from", "value"} or ("role" in keys and keys & {"content", "tool_calls"})
        for keys in keys_of
    )


def _as_turns(value: Any, name: str, role: str, unused: Names) -> list[Turn]:
    if name == "chosen" and object_in(value).keys() >= {"from", "value"}:
        value = decoded(value)
    if _holds_turns(value):
        return turns_in([value] if isinstance(value, dict) else value, name, unused)
    return [Turn(role, text)] if (text := text_in(value, name)) else []


def _prompt_and_reply(before: list[Turn], reply: list[Turn], rejected: Any) -> list[Turn]:
    """A reply may be the whole chat. Its prompt then ends where the rejected one differs."""
    if not reply or reply[0].role == ASSISTANT or (before and before[-1] not in reply):
        return _untrained(before) + reply
    shared = max((n + 1 for n, turn in enumerate(reply) if turn.role == USER), default=0)
    if _holds_turns(rejected):
        pairs = zip(reply, _as_turns(rejected, "rejected", ASSISTANT, Names()), strict=False)
        shared = next((n for n, (ours, other) in enumerate(pairs) if ours != other), shared)
    return _untrained([t for t in before if t not in reply] + reply[:shared]) + reply[shared:]


def _untrained(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(train=False, parts=()) if turn.is_trained else turn for turn in turns]


def _lists_answers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _first_answer(value: Any) -> Any:
    """SQuAD lists several, as {"text": [...]} or [{"text": ...}], and is trained on the first."""
    answers = decoded(value)
    if isinstance(answers, str) and answers.startswith(("{'", "['", '{"', '["', "[{")):
        raise ValueError("the field 'answers' is not JSON. Write it with json.dumps.")
    for _ in range(2):
        if isinstance(answers, dict):
            if answers and "text" not in answers:
                raise ValueError("the field 'answers' has no 'text'. Put the answers there.")
            answers = answers.get("text")
        if isinstance(answers, list):
            answers = answers[0] if answers else None
    return answers
