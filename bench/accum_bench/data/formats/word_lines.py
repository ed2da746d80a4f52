"""Tagged text as CoNLL has it: a word and its tag on each line, and a blank after a sentence."""

from collections.abc import Iterator
from itertools import groupby

from accum_bench.data.formats.source import BrokenFileError
from accum_bench.data.values import Fields

_CONLL_U_COLUMNS = 10


def sentences(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Fields]]:
    for is_blank, block in groupby(lines, key=lambda each: not each[1].strip()):
        tagged = [] if is_blank else [(n, pair) for n, line in block if (pair := _pair(n, line))]
        if tagged:
            words, tags = zip(*(pair for _, pair in tagged), strict=True)
            yield tagged[0][0], {"tokens": list(words), "tags": list(tags)}


def _pair(number: int, line: str) -> tuple[str, str] | None:
    cells = line.strip().split("\t") if "\t" in line.strip() else line.split()
    # A word can be "#" too, but no tag follows a comment.
    is_comment = line.startswith("# ") and ("=" in line or len(cells) > 4)
    if is_comment or cells[0] == "-DOCSTART-":
        return None
    if len(cells) == _CONLL_U_COLUMNS and "\t" in line:
        return (cells[1], cells[3]) if cells[0].isdigit() else None  # 1-2 spans two words
    if not 2 <= len(cells) <= (_CONLL_U_COLUMNS if "\t" in line else 4):
        raise BrokenFileError(
            number,
            "for token-classification, each line of plain text holds a word and, last, its tag, "
            "and a blank line ends a sentence. Or save rows of tokens + ner_tags as JSON Lines.",
        )
    return cells[0], cells[-1]
