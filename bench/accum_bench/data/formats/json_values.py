"""JSON Lines, and JSON with a list of rows. Only one row is in memory at a time.

json parses each row, and this only finds where rows begin. ijson would refuse the NaN that Python
writes, turn half an emoji into "?" without a word, and give no line numbers.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from accum_bench.data.formats.source import (
    DEEPEST,
    LONGEST_ROW,
    TOO_LONG,
    BrokenFileError,
    require_text,
)
from accum_bench.data.shapes import Columns
from accum_bench.data.values import DECODER, Fields

_BLOCK = 2**20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_TOO_DEEP = f"nested too deeply: the limit is {DEEPEST} levels."
_TOO_MANY_DIGITS = "a number has thousands of digits. If it is text, put it in quotes."


def json_rows(text: TextIO, columns: Columns) -> Iterator[tuple[int, Fields]]:
    reader = _Reader(text)
    while mark := reader.peek():
        for line, value in reader.items() if mark == "[" else [reader.value()]:
            if not isinstance(value, dict):
                raise BrokenFileError(line, "not an object. Each row has to be one.")
            if columns.has_rows(value):
                yield line, value
            else:
                yield from ((line, row) for row in _unwrapped(value, columns))


def _unwrapped(value: Fields, columns: Columns) -> Iterator[Fields]:
    """The rows of {"data": [...]}, each with the outer fields, such as a system prompt for all."""
    lists = [k for k, inner in value.items() if _holds_rows(inner) and columns.has_rows(inner[0])]
    if len(lists) != 1:
        yield value
        return
    rows = value.pop(lists[0])
    yield from (value | row for row in rows)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(e, dict) for e in value)


class _Reader:
    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1

    def peek(self) -> str:
        """The next character that is not space, or none at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def items(self) -> Iterator[tuple[int, Any]]:
        self._advance(self._at + 1)
        while self.peek() != "]":
            yield self.value()
            if (mark := self.peek()) == ",":
                self._advance(self._at + 1)
            elif mark != "]":
                cause = "a comma is missing" if mark else "the file ends inside the list"
                raise BrokenFileError(self._line, f"not JSON ({cause}).")
        self._advance(self._at + 1)

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError as error:
                raise BrokenFileError(self._line, _TOO_DEEP) from error
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend an error before a line's end.
                if self._buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._named(error) from error
            except ValueError as error:  # Python converts only so many digits
                raise BrokenFileError(self._line, _TOO_MANY_DIGITS) from error
        line, brackets = self._line, sum(self._buffer.count(each, self._at, end) for each in "[{")
        if brackets > DEEPEST and _is_too_deep(value):
            raise BrokenFileError(line, _TOO_DEEP)
        self._advance(end)
        return line, value

    def _named(self, error: json.JSONDecodeError) -> BrokenFileError:
        before = self._buffer[self._at : error.pos]
        line = self._line + before.rstrip().count("\n")
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if error.doc[error.pos : error.pos + 1] in ("", "\n"):
            cause = "the row is cut off, or a text holds a line break"
        return BrokenFileError(line, f"not JSON ({cause}).")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > LONGEST_ROW:
            raise BrokenFileError(self._line, f"{TOO_LONG} Put the rows in a list, or one a line.")
        if not (more := self._text.read(min(max(_BLOCK, held), LONGEST_ROW + 1 - held))):
            return False
        require_text(more, self._line + self._buffer.count("\n", self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)
