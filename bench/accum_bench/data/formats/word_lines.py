"""Tagged text with a word on each line: CoNLL's files, and tables that number the sentences."""

from collections.abc import Iterator
from itertools import groupby

from accum_bench.data.formats.source import BrokenFileError
from accum_bench.data.shapes import Columns
from accum_bench.data.values import Fields, is_missing, looks_like_json, plain_name

_CONLL_COLUMNS, _CONLL_U_COLUMNS = 4, 10
_SENTENCE_IDS = ("sentence_id", "sentence_#", "sentence_idx", "sent_id", "sentence")
Rows = Iterator[tuple[int, Fields]]


def sentences(lines: Iterator[tuple[int, str]], columns: Columns) -> Rows:
    """A blank line ends each."""
    width = 0
    for _, block in groupby(lines, key=lambda each: not each[1].strip()):
        tagged = []
        for number, cells in ((n, cells) for n, line in block if (cells := _cells(n, line))):
            is_header, width = not width and columns.fit(cells), width or len(cells)
            if len(cells) != width:
                raise BrokenFileError(
                    number, f"{len(cells)} columns, where the lines above have {width}."
                )
            if width == _CONLL_U_COLUMNS:
                cells = [cells[1], cells[3]] if cells[0].isdigit() else []  # 1-2 spans two words
            if cells and not is_header:
                tagged.append((number, cells[0], cells[-1]))
        if tagged:
            numbers, words, tags = zip(*tagged, strict=True)
            yield numbers[0], {"tokens": list(words), "tags": list(tags)}


def joined_words(rows: Rows, columns: Columns) -> Rows:
    """A row whose sentence is empty, or that of the row above, goes on with that sentence."""
    first, current = 0, None
    sentence: Fields = {}
    for number, fields in rows:
        names = {plain_name(name): name for name in fields}
        shape = columns.fit(names)
        key = next((names[each] for each in _SENTENCE_IDS if each in names), None)
        word, tag = (names[each] for each in shape.required) if shape else ("", "")
        is_a_word = bool(shape) and is_one_word(fields[word])
        if is_a_word and key is None and plain_name(word) in ("word", "token"):
            raise BrokenFileError(number, "each row has one word. Add a column sentence_id.")
        goes_on = is_a_word and key and (is_missing(fields[key]) or fields[key] == current)
        if sentence and not goes_on:
            yield first, sentence
            sentence = {}
        if not (is_a_word and key):
            yield number, fields
            continue
        if not sentence:
            first, current, sentence = number, fields[key], fields | {word: [], tag: []}
            del sentence[key]
        sentence[word].append(fields[word])
        sentence[tag].append(fields[tag])
    if sentence:
        yield first, sentence


def is_one_word(cell: object) -> bool:
    if not isinstance(cell, str):
        return not isinstance(cell, list)
    return len(cell.split()) <= 1 and (len(cell.strip()) <= 1 or not looks_like_json(cell))


def _cells(number: int, line: str) -> list[str]:
    """There are none in a comment."""
    has_tabs = "\t" in line.strip()
    cells = line.strip().split("\t") if has_tabs else line.split()
    # A word can be "#" too.
    is_comment = line.startswith("# ") and ("=" in line or ":" in line or len(cells) > 4)
    if not cells or is_comment or cells[0] == "-DOCSTART-":
        return []
    if not 2 <= len(cells) <= (_CONLL_U_COLUMNS if has_tabs else _CONLL_COLUMNS):
        raise BrokenFileError(
            number,
            "for token-classification, each line of plain text holds a word and, last, its tag, "
            "and a blank line ends a sentence. Or save rows of tokens + ner_tags as JSON Lines.",
        )
    is_quoted = all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in cells)
    return [cell[1:-1].replace('""', '"') for cell in cells] if is_quoted else cells
