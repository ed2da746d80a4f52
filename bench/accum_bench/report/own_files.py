"""Writes a report's files, and replaces only those that accum-bench wrote and nobody changed."""

import hashlib
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from accum_bench.errors import InputError

LIST_NAME = ".accum-bench-files.json"
PAGES = ("README.md", "index.html")

_TITLE = rb"(Gradient accumulation report|Which frameworks get gradient accumulation right\?)"
# How each kind of file looks in every release. A match does not rule out an edit.
_LOOKS = {
    ".md": rb"# " + _TITLE + rb"\n.*\[summary\.csv\]\(summary\.csv\)\.\n",
    ".html": rb"<!doctype html>\n.{,200}<title>" + _TITLE + rb"</title>.*</html>\n",
    ".csv": rb"(workload,device,precision,batch,ranks|framework,version,variant),.*",
    ".py": rb'"""Does .{,400}Written by accum-bench survey\..*',
    ".png": rb"\x89PNG.{,60}Software\0Matplotlib.{,80}pHYs\0\0\x10\xeb.*",  # at 110 dpi
}
# Another matplotlib or CPU gives other pictures, and other last digits in a table's sort keys.
_UNSTEADY = re.compile(rb'data:image/png;base64,[\w+/=]+|data-key="[^"]*"')
_MARKUP = re.compile(rb"<(script|style)>.*?</\1>|<[^<>]*>|\s", re.DOTALL)


class _FileList(BaseModel):
    written_by: Literal["accum-bench"]
    sha256: dict[str, str]


@contextmanager
def draft_for(folder: Path) -> Iterator[Path]:
    """A scratch folder to draw into. Its files then go to `folder`, or none of them does."""
    with tempfile.TemporaryDirectory(prefix="accum-bench-") as name:
        yield (draft := Path(name))
        paths = sorted(each for each in draft.rglob("*") if each.is_file())
        files = {each.relative_to(draft).as_posix(): each.read_bytes() for each in paths}
    try:
        write(folder, files)
    except InputError as error:
        raise InputError(f"{error} Then accum-bench report draws the stored results.") from error


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    listed = _read_list(folder)
    unlisted = _unlisted(folder, files, listed)
    found = {name: (folder / name).read_bytes() for name in unlisted}
    if unknown := [name for name in found if not _equal(found[name], files[name], _UNSTEADY)]:
        if foreign := unknown if listed else _not_an_earlier_drawing(unknown, found, files):
            raise _refusal(folder, foreign)
        _set_aside(folder, unknown)
    for name, content in files.items():
        _replace(folder / name, content)
        listed[name] = hashlib.sha256(content).hexdigest()
    file_list = _FileList(written_by="accum-bench", sha256=listed)
    _replace(folder / LIST_NAME, file_list.model_dump_json(indent=1).encode() + b"\n")


def require_replaceable(folder: Path, patterns: Iterable[str]) -> None:
    """Before a long run, for the files that it may write at its end."""
    names = []
    for pattern in patterns:
        _require_plain(folder, pattern)
        names += [each.relative_to(folder).as_posix() for each in sorted(folder.glob(pattern))]
    if foreign := _unlisted(folder, names, _read_list(folder)):
        raise _refusal(folder, foreign)


def require_real_folder(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        raise _refusal(path.parent, [path.name])


def _unlisted(folder: Path, names: Iterable[str], listed: Mapping[str, str]) -> list[str]:
    """Those that exist, and are not as they were last written."""
    found = []
    for name in names:
        _require_plain(folder, name)
        path = folder / name
        if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() != listed.get(name):
            found.append(name)
    return found


def _not_an_earlier_drawing(
    names: list[str], found: Mapping[str, bytes], drawn: Mapping[str, bytes]
) -> list[str]:
    """Without a list: what another release, or an earlier state of the results, cannot explain."""
    pages = [name for name in PAGES if name in found]
    current = [name for name in pages if _equal(found[name], drawn[name], _MARKUP)]

    def is_explained(name: str) -> bool:
        suffix = Path(name).suffix
        # If one page says what it would say now, other words can differ only by an edit.
        if current and suffix != ".png" and not (suffix == ".html" and name in current):
            return False
        return suffix in _LOOKS and re.fullmatch(_LOOKS[suffix], found[name], re.DOTALL) is not None

    # A folder may have been stored with one page. Then its table has to be another release's too.
    is_a_report = bool(current) or len(pages) + ("summary.csv" in names) > 1
    return [name for name in names if not (is_a_report and is_explained(name))]


def _set_aside(folder: Path, names: list[str]) -> None:
    candidates = (folder / f"earlier-{number}" for number in count(1))
    kept = next(each for each in candidates if not os.path.lexists(each))
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(kept / name)
    print(f"Files of an earlier drawing differ from this one, and are in {kept}", file=sys.stderr)


def _require_plain(folder: Path, name: str) -> None:
    """accum-bench makes no links, so one that is in the way is somebody else's."""
    path = folder / name
    if path.parent != folder:
        require_real_folder(path.parent)
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise _refusal(folder, [name])


def _read_list(folder: Path) -> dict[str, str]:
    _require_plain(folder, LIST_NAME)
    if not (path := folder / LIST_NAME).exists():
        return {}
    try:
        return _FileList.model_validate_json(path.read_bytes()).sha256
    except ValidationError as error:
        raise _refusal(folder, [LIST_NAME]) from error


def _replace(path: Path, content: bytes) -> None:
    """By renaming, so that a full disk cuts no file short, and a hard link keeps its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _equal(first: bytes, second: bytes, ignored: re.Pattern[bytes]) -> bool:
    return ignored.sub(b"", first) == ignored.sub(b"", second)


def _refusal(folder: Path, names: list[str]) -> InputError:
    shown = ", ".join(str(folder / name) for name in names[:5])
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return InputError(
        f"This would replace {shown}{more}, which accum-bench did not write or which changed "
        "since. Move or delete what is in the way, or move the results to a folder of their own."
    )
