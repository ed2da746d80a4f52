"""Writes and reads results.jsonl."""

import fcntl
import json
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from accum_bench.errors import InputError
from accum_bench.results.schema import FORMAT, Failure, Footer, Header, Record, Resumed

FILE_NAME = "results.jsonl"
LOGS = "logs"

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)
_RECORD_START = b'{"kind":"'
_held: dict[Path, BinaryIO] = {}  # a lock ends with the process, however that ends
Kind = TypeVar("Kind")
First = TypeVar("First", bound=BaseModel)


@dataclass(frozen=True)
class Results:
    header: Header
    records: list[Record]

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [record for record in self.records if isinstance(record, kind)]


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        advice = ", or finish its run with --resume" if (folder / FILE_NAME).is_file() else ""
        raise InputError(
            f"{folder} exists and is not an empty folder. Choose another --out{advice}."
        )


def create(folder: Path, header: BaseModel) -> None:
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / FILE_NAME).touch(exist_ok=False)
    except FileExistsError as error:
        raise InputError(f"Another run has just taken {folder}. Choose another --out.") from error
    _hold(folder)
    try:
        append(folder, header)
    except OSError:
        (folder / FILE_NAME).unlink()  # half a header could be neither opened nor resumed
        raise


def reopen(folder: Path) -> None:
    """For more records. A last line that was cut off goes, and one that is whole is ended."""
    _hold(folder)
    with (folder / FILE_NAME).open("r+b") as file:
        whole, _, last = file.read().rpartition(b"\n")
        last = last.strip(b"\0")  # what a crash of the machine can leave
        try:
            json.loads(last)
        except ValueError:
            if not _RECORD_START.startswith(last[: len(_RECORD_START)]):
                raise InputError(
                    f"The last line of {file.name} is not a record of accum-bench. Remove it first."
                ) from None
            file.truncate(len(whole) + 1)
        else:
            file.write(b"\n")
    append(folder, Resumed())


def append(folder: Path, record: BaseModel) -> None:
    path = folder / FILE_NAME
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(record.model_dump_json() + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def keep_log(folder: Path, status: str, text: str) -> Path:
    (logs := folder / LOGS).mkdir(exist_ok=True)
    paths = (logs / f"{n}-{status}.log" for n in count(1 + len(list(logs.iterdir()))))
    path = next(each for each in paths if not os.path.lexists(each))
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def first_line(folder: Path) -> dict[str, Any]:
    """The header of any kind of results, once its format is known to be readable."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"There is no {FILE_NAME} in {folder}.")
    with path.open("rb") as file:
        line = file.readline()
    try:
        header = {"kind": "run"} | json.loads(line)
        if (version := header["format"]) > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this accum-bench reads up to {FORMAT}. "
                "Upgrade accum-bench to open it."
            )
    except (ValueError, KeyError, TypeError) as error:
        raise _no_header(path) from error
    return header


def load(folder: Path) -> Results:
    header, records = read(folder, Header, _RECORD)
    return Results(header, current(records))


def read(folder: Path, first: type[First], rest: TypeAdapter[Kind]) -> tuple[First, list[Kind]]:
    path = folder / FILE_NAME
    try:
        header = first.model_validate(first_line(folder))
    except ValidationError as error:
        raise _no_header(path) from error
    records, lines = [], path.read_bytes().split(b"\n")[1:]
    for number, line in enumerate(lines, start=2):
        if not line.strip():
            continue
        try:
            records.append(rest.validate_json(line))
        except ValidationError as error:
            # A last line without its newline was cut off when the run was killed.
            if number <= len(lines):
                raise InputError(f"{path}, line {number}: {error.errors()[0]['msg']}") from error
    return header, records


def current(records: list[Any]) -> list[Any]:
    """Without what a resumed run replaced: failures, the end, and what it measured again."""
    kept: list[Any] = []
    earlier: dict[str, Any] = {}
    replaced = set()
    for record in records:
        if isinstance(record, Resumed):
            kept = [each for each in kept if not isinstance(each, Failure | Footer)]
            earlier = {_subject(each): each for each in kept if not isinstance(each, Resumed)}
        elif earlier and (older := earlier.get(_subject(record))):
            replaced.add(id(older))
        kept.append(record)
    return [each for each in kept if id(each) not in replaced]


def _subject(record: BaseModel) -> str:
    names = "kind configuration repeat window workload device batch strategy targets message task"
    return record.model_dump_json(include={*names.split(), "name", "precision", "seed"})


def _hold(folder: Path) -> None:
    if (path := (folder / FILE_NAME).resolve()) in _held:
        return
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        file.close()
        raise InputError(f"Another run is still writing to {folder}.") from error
    except OSError:
        pass  # some network file systems have no locks
    _held[path] = file


def _no_header(path: Path) -> InputError:
    return InputError(f"{path} does not start with the header of an accum-bench run.")
