"""Writes and reads results.jsonl."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from accum_bench.errors import InputError
from accum_bench.schema import FORMAT, Header, Record

FILE_NAME = "results.jsonl"

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Results:
    header: Header
    records: list[Record]

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [record for record in self.records if isinstance(record, kind)]


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another --out.")


def create(folder: Path, header: Header) -> None:
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / FILE_NAME).open("x", encoding="utf-8") as file:
        file.write(header.model_dump_json() + "\n")


def append(folder: Path, record: Record) -> None:
    with (folder / FILE_NAME).open("a", encoding="utf-8") as file:
        file.write(record.model_dump_json() + "\n")


def keep_log(folder: Path, status: str, text: str) -> Path:
    (logs := folder / "logs").mkdir(exist_ok=True)
    path = logs / f"{1 + len(list(logs.iterdir()))}-{status}.log"
    path.write_text(text, encoding="utf-8")
    return path


def load(folder: Path) -> Results:
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"There is no {FILE_NAME} in {folder}.")
    first, *lines = path.read_bytes().split(b"\n")
    header = _read_header(path, first)
    records = []
    for number, line in enumerate(lines, start=2):
        if not line.strip():
            continue
        try:
            records.append(_RECORD.validate_json(line))
        except ValidationError as error:
            # A last line without its newline was cut off when the run was killed.
            if number <= len(lines):
                raise InputError(f"{path}, line {number}: {error.errors()[0]['msg']}") from error
    return Results(header, records)


def _read_header(path: Path, line: bytes) -> Header:
    try:
        if (version := json.loads(line)["format"]) > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this accum-bench reads up to {FORMAT}. "
                "Upgrade accum-bench to open it."
            )
        return Header.model_validate_json(line)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not start with the header of an accum-bench run.") from error
