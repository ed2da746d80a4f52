"""Reads JSON Lines in the usual shapes of prompt and completion."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accum_bench.data.corpus import Corpus, Example, draw
from accum_bench.errors import InputError

# The prompt's required fields and its optional ones, then the completion's field.
_SHAPES: list[tuple[list[str], list[str], str]] = [
    (["prompt"], [], "completion"),
    (["question"], [], "answer"),
    (["instruction"], ["input"], "output"),
    ([], [], "text"),
]


def read_jsonl(path: Path, sample_size: int) -> Corpus:
    if not path.is_file():
        raise InputError(f"--data: there is no file {path}.")
    sample, total = draw(_examples(path), sample_size)
    if not total:
        raise InputError(f"{path} holds no rows.")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return Corpus(path.name, digest.hexdigest(), total, sample)


def _examples(path: Path) -> Iterator[Example]:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    # Bad bytes become lone surrogates, which lets the error name their line.
    with path.open(encoding=encoding, errors="replace" if is_utf16 else "surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    yield _example(_parse(line))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from error


def _parse(line: str) -> dict[str, Any]:
    expected = "Expected JSON Lines: one object on each line."
    try:
        line.encode()
        # A number in a text field is kept as it was written.
        row = json.loads(line, parse_int=str, parse_float=str)
    except UnicodeEncodeError as error:
        raise ValueError(f"not UTF-8 text. {expected}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.pos + 1}). {expected}") from error
    except RecursionError as error:
        raise ValueError("nested too deeply.") from error
    if not isinstance(row, dict):
        raise ValueError(f"not an object. {expected}")
    return {key.strip().lower(): value for key, value in row.items()}


def _example(row: dict[str, Any]) -> Example:
    for required, optional, completion in _SHAPES:
        if all(field in row for field in (*required, completion)):
            parts = (_text(row, field) for field in (*required, *optional))
            return Example("".join(f"{part}\n" for part in parts if part), _text(row, completion))
    shapes = "; ".join(" + ".join([*required, completion]) for required, _, completion in _SHAPES)
    raise ValueError(f"has the fields {sorted(row)}. Expected one of: {shapes}.")


def _text(row: dict[str, Any], field: str) -> str:
    value = row.get(field)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"the field {field!r} holds a {type(value).__name__}, not text.")
    # Half of an escaped emoji is valid JSON, but no tokenizer takes it.
    return (value or "").encode(errors="replace").decode()
