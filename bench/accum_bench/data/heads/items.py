"""A row's fields as what a head is trained on."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from accum_bench.data.examples import NO_TARGET, Chat, Example, Item, Label, Sample, Tokens
from accum_bench.data.heads import MASKED_LM, SEQ2SEQ, TOKEN
from accum_bench.data.heads.columns import IDS, HeadColumns
from accum_bench.data.heads.labels import Census, label_in
from accum_bench.data.ready_ids import for_each_id, numbers_in, require_ids
from accum_bench.data.samples import layout, samples_of
from accum_bench.data.shapes import Shape
from accum_bench.data.values import Fields, Names, decoded, is_missing, object_in, text_in

_ENTRY = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,'"]+""")


def items_of(
    fields: Fields,
    columns: HeadColumns,
    place: str,
    unused: Names,
    is_binary: Callable[[str], bool],
    census: Census,
) -> Iterator[tuple[Shape, Item]]:
    """Raises a ValueError that says what is wrong with the row."""
    names, shape = layout(tuple(fields), columns)
    if shape is None or shape.kind in ("text", "chat", "tokens"):
        if columns.head == SEQ2SEQ and IDS in names:  # without labels, the text has to serve
            unused.add(names[IDS])
            fields = {name: value for name, value in fields.items() if name != names[IDS]}
        for found, sample in samples_of(fields, columns, place, unused, is_binary):
            yield found, as_item(sample, columns.head)
        return
    row = {name: fields[names[name]] for name in (*shape.required, *shape.optional)}
    for name in filter(lambda name: name not in row, names):
        unused.add(names[name])
    *inputs, last = shape.required
    if shape.kind == "translation":
        item = _translation(row[last], unused)
    elif shape.kind == "ids":
        item = _ready(row, last, columns.head, place, census)
    elif columns.head == TOKEN:
        words = tuple(text_in(word, inputs[0]) for word in _entries(row[inputs[0]], inputs[0]))
        item = Item(words, _tags(row[last], last, len(words), inputs[0], place, census))
    else:
        texts = tuple(text_in(row[name], name) for name in inputs)
        has_text = any(map(str.strip, texts))  # a row of totals or units has none
        item = Item(texts, _labels(row[last], last, place, census) if has_text else None)
    yield shape, item


def as_item(sample: Sample, head: str) -> Item:
    """What a causal language model would read, for a masked one or for seq2seq."""
    if isinstance(sample, Tokens):
        pairs = zip(sample.ids, sample.labels, strict=True)
        is_masked = any(label not in (own, NO_TARGET) for own, label in pairs)
        labels = tuple(sample.labels) if is_masked else None
        return Item((), labels, tuple(sample.ids), place=sample.place)
    if isinstance(sample, Chat):
        last = max((n for n, turn in enumerate(sample.turns) if turn.is_trained), default=0)
        turns = [(turn.role, turn.content or turn.calls_as_text) for turn in sample.turns]
        asked = "".join(f"{role}: {text}\n" for role, text in turns[:last])
        sample = Example(asked, turns[last][1] if last else "")
    assert isinstance(sample, Example)
    if head == MASKED_LM:
        return Item((sample.prompt + sample.completion,), None)
    return Item((sample.prompt.removesuffix("\n"), sample.completion), None)


def _translation(value: Any, unused: Names) -> Item:
    if len(texts := object_in(value)) < 2:
        raise ValueError('\'translation\' has to hold two languages, as {"en": ..., "de": ...}.')
    for language in [*texts][2:]:
        unused.add(f"translation.{language}")
    return Item(tuple(text_in(texts[language], language) for language in [*texts][:2]), None)


def _ready(row: Fields, name: str, head: str, place: str, census: Census) -> Item:
    given = row.pop(name)
    ids = numbers_in(row, IDS)
    attended, types = (for_each_id(row, n, ids) for n in ("attention_mask", "token_type_ids"))
    real = [n for n in range(len(ids)) if not attended or attended[n]]
    labels: tuple[Label | None, ...] | None
    targets = numbers_in({name: given}, name) if head == SEQ2SEQ else []
    require_ids([*ids, *types], targets)
    if head == SEQ2SEQ:
        labels = tuple(each for each in targets if each != NO_TARGET)
    elif head == TOKEN:
        tags = _tags(given, name, len(ids), IDS, place, census)
        labels = tuple(tags[n] for n in real)
    else:
        labels = _labels(given, name, place, census)
    own_types = tuple(types[n] for n in real) if any(types) else ()
    return Item((), labels, tuple(ids[n] for n in real), own_types, place)


def _labels(value: Any, name: str, place: str, census: Census) -> tuple[Label | None, ...] | None:
    if is_list := _is_list(value):
        labels = tuple(label_in(each, name) for each in _entries(value, name))
    elif (label := label_in(value, name)) is None:
        return None
    else:
        labels = (label,)
    census.list_lengths.add(len(labels) if is_list else 1)
    for each in labels:
        census.add(each, place)
    return labels


def _tags(
    value: Any, name: str, due: int, of: str, place: str, census: Census
) -> tuple[Label | None, ...]:
    tags = tuple(label_in(each, name) for each in _entries(value, name)) or (None,) * due
    if len(tags) != due:
        raise ValueError(f"{due} in {of!r}, but {len(tags)} in {name!r}. Each needs one label.")
    for each in tags:
        if isinstance(each, float):
            raise ValueError(f"the field {name!r} holds {each:g}, which is no class.")
        census.add(each, place)
    return tags


def _is_list(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip()[:1] + value.strip()[-1:] == "[]"
    return isinstance(value, list)


def _entries(value: Any, name: str) -> list[Any]:
    """A list, or its text: as JSON, as pandas and NumPy print it, or parted by spaces."""
    if isinstance(value := decoded(value), list):
        return value
    if is_missing(value):
        return []
    if not _is_list(text := text_in(value, name).strip()):
        return text.split()
    entries = _ENTRY.findall(text[1:-1])
    if "..." in entries:
        raise ValueError(f"the list in {name!r} was printed cut short. Write it with json.dumps.")
    return [_unquoted(each) if each[0] in "'\"" else each for each in entries]


def _unquoted(entry: str) -> str:
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a backslash that escapes nothing
        return ast.literal_eval(entry)
    return entry[1:-1]
