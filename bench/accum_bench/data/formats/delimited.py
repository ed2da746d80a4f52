"""CSV and TSV. Every cell stays the text that it is."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from accum_bench.data.formats.source import LONGEST_ROW, BrokenFileError
from accum_bench.data.shapes import Columns
from accum_bench.data.values import Fields, plain_name

TITLE_LINES = 30
_LONGEST_HEADER = 2**20
_MOST_LINES = 2**20  # of one row; a book has some ten thousand
_QUOTING = 'Quote the whole cell, and write each quote inside it as "".'
Lines = Iterator[tuple[int, str]]


def delimited_rows(lines: Lines, usual: str, columns: Columns) -> Iterator[tuple[int, Fields]]:
    csv.field_size_limit(LONGEST_ROW)
    top = []
    for each in islice(lines, TITLE_LINES):
        top.append(each)
        if len(each[1]) > _LONGEST_HEADER:
            break
    if not top:
        return
    place, delimiter, header = _find_header(top, usual, columns)
    named = [plain_name(name) for name in header if plain_name(name) in columns.wanted]
    if twice := [name for name in named if named.count(name) > 1]:
        raise BrokenFileError(top[place][0], f"two columns are called {twice[0]!r}.")
    least = max(n for n, name in enumerate(header) if name.strip()) + 1
    for number, cells in _records(chain(top[place + 1 :], lines), delimiter):
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < least or any(cell.strip() for cell in cells[len(header) :]):
            raise BrokenFileError(
                number,
                f"{len(cells)} cells, where the header has {len(header)}. A text that holds "
                f"{delimiter!r} or a line break needs double quotes around it.",
            )
        yield number, dict(zip(header, cells, strict=False))


def _find_header(
    top: list[tuple[int, str]], usual: str, columns: Columns
) -> tuple[int, str, list[str]]:
    """The first line that names known columns. A title such as "Text" yields to a wider one."""
    candidates = [
        (
            place,
            delimiter,
            next(csv.reader([line[:_LONGEST_HEADER].rstrip("\n")], delimiter=delimiter), []),
        )
        for place, (_, line) in enumerate(top)
        for delimiter in dict.fromkeys(usual + ",;\t|")
    ]
    if not (fitting := [each for each in candidates if columns.fit(each[2])]):
        # To say what was found: the first line with columns, at the file's own delimiter if any.
        split = [each for each in candidates if each[0] < 5 and len(each[2]) > 1] or candidates
        place, _, cells = min(split, key=lambda each: (each[0], each[1] != usual, -len(each[2])))
        raise BrokenFileError(top[place][0], columns.mismatch(cells))
    if sum(bool(cell.strip()) for cell in fitting[0][2]) == 1:
        wider = (e for e in fitting if sum(plain_name(c) in columns.wanted for c in e[2]) > 1)
        return next(wider, fitting[0])
    return fitting[0]


def _records(lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    first = length = 0

    def feed() -> Iterator[str]:
        nonlocal first, length
        for number, line in lines:
            first, length = first or number, length + len(line)
            if length > LONGEST_ROW or number - first >= _MOST_LINES:
                raise BrokenFileError(
                    first,
                    f"a double quote is still open on line {number}, and a row may have only "
                    f"{_MOST_LINES:,} lines and {LONGEST_ROW:,} characters. {_QUOTING}",
                )
            yield line

    try:
        for cells in csv.reader(feed(), delimiter=delimiter, strict=True):
            yield first, cells
            first = length = 0
    except csv.Error as error:
        cause = f"a cell starts with a double quote and does not end with one. {_QUOTING}"
        raise BrokenFileError(first, cause) from error
