"""Opens a file of any known format, and gives its rows one at a time."""

import gzip
import json
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from accum_bench.data.formats.arrow import arrow_rows
from accum_bench.data.formats.delimited import TITLE_LINES, delimited_rows
from accum_bench.data.formats.json_values import json_rows
from accum_bench.data.formats.source import BrokenFileError, lines_of, open_bytes, text_of
from accum_bench.data.formats.word_lines import is_one_word, joined_words, sentences
from accum_bench.data.shapes import Columns
from accum_bench.data.values import Fields
from accum_bench.errors import InputError

_BY_SUFFIX = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".tab": "TSV",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    **dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "CoNLL"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
_BY_START = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_BINARY = ("Parquet", "Arrow")
_UNREADABLE = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an old spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer to the data",
}
KNOWN = "JSON Lines, JSON, CSV, TSV, Parquet, Arrow or plain text"


def rows_of(path: Path, columns: Columns) -> Iterator[tuple[str, Fields]]:
    """Each row with its place, such as "rows.csv, line 7"."""
    if not path.is_file():
        what = f"{path} is not a regular file" if path.exists() else f"there is no file {path}"
        raise InputError(f"--data: {what}.")
    number, unit = 0, "line"
    try:
        kind = format_of(path)
        unit = "row" if kind in _BINARY else "line"
        rows = _rows(path, kind, columns)
        for number, fields in joined_words(rows, columns) if columns.has_word_lines else rows:
            yield f"{path}, {unit} {number}", fields
    except BrokenFileError as error:
        place = f", {unit} {error.line}" if error.line else ""
        raise InputError(f"{path}{place}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: its gzip is broken after {unit} {number} ({error}).") from error


def format_of(path: Path) -> str:
    """By its content where that is plain, and else by its name."""
    with open_bytes(path) as file:
        start = file.read(32)
    for magic, what in _UNREADABLE.items():
        if start.startswith(magic):
            raise BrokenFileError(0, f"this is {what}. Save it as {KNOWN}, gzipped or not.")
    named = named_format(path.name.lower().removesuffix(".gz"))
    for magic, kind in _BY_START.items():
        if start.startswith(magic) and (named in (None, *_BINARY) or not magic.isalnum()):
            return kind
    if named in ("JSON", *_BINARY):
        return named
    with text_of(path) as text:
        first = next((line.strip() for _, line in lines_of(text) if line.strip()), "{")
    if _is_an_object(first) or (named is None and first[0] in "[{"):
        return "JSON"
    if named is None:
        raise BrokenFileError(
            0, "its name does not tell its format. End it in .jsonl, .csv, .tsv or .txt."
        )
    return named


def named_format(name: str) -> str | None:
    return _BY_SUFFIX.get(Path(name).suffix)


def _rows(path: Path, kind: str, columns: Columns) -> Iterator[tuple[int, Fields]]:
    if kind in _BINARY:
        yield from arrow_rows(path, kind, columns)
        return
    with text_of(path) as text:
        if kind == "JSON":
            yield from json_rows(text, columns)
        elif _is_conll(path, kind, columns):
            yield from sentences(lines_of(text), columns)
        elif kind == "text":
            yield from _plain_rows(lines_of(text), columns)
        else:
            yield from delimited_rows(lines_of(text), "\t" if kind == "TSV" else ",", columns)


def _is_conll(path: Path, kind: str, columns: Columns) -> bool:
    """Tagged words are also saved as .txt and .tsv, with no header or one for two columns."""
    if kind == "CSV" or not columns.has_word_lines or columns.are_named or columns.label:
        return kind == "CoNLL"
    with text_of(path) as text:
        top = [line.replace('"', "").split("\t") for _, line in islice(lines_of(text), TITLE_LINES)]
    if (start := next((n for n, cells in enumerate(top) if columns.fit(cells)), None)) is None:
        return True
    return len(top[start]) == 2 and all(is_one_word(cells[0]) for cells in top[start:])


def _plain_rows(lines: Iterator[tuple[int, str]], columns: Columns) -> Iterator[tuple[int, Fields]]:
    for number, line in lines:
        # Spreadsheets save "Unicode text" as a table with tabs, under the name .txt.
        is_named = columns.are_named or columns.label
        if number == 1 and (is_named or ("\t" in line and columns.fit(line.split("\t")))):
            yield from delimited_rows(chain([(number, line)], lines), "\t", columns)
        elif line.strip():
            yield number, {"text": line.removesuffix("\n")}


def _is_an_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
