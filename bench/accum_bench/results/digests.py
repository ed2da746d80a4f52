"""SHA-256 digests of files, packages and values. They do not depend on where a file lies."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from itertools import chain
from pathlib import Path

MISSING = "missing"

_BLOCK = 2**20
_SAMPLED_BLOCKS = 256
_PACKAGE_FILES = (".py", ".toml", ".json")


def of_bytes(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(hashlib.sha256(chunk).digest())
    return digest.hexdigest()


def of_path(path: Path) -> str:
    """Of a package's folder, or of a file. One above 256 MiB is read at 256 even steps."""
    if not path.is_dir():
        return _of_file(path, _SAMPLED_BLOCKS)
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return of_files(path, (each for each in found if each.name.endswith(_PACKAGE_FILES)))


def of_files(root: Path, paths: Iterable[Path]) -> str:
    start = len(str(root))
    return of_bytes(sorted(os.fsencode(f"{str(p)[start:]} {_of_file(p, None)}") for p in paths))


def _of_file(path: Path, most_blocks: int | None) -> str:
    try:
        status = path.stat()
        state = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return _read(str(path), status.st_size, most_blocks, state)
    except OSError:
        return MISSING


@cache  # by `state`, so a file is read again only after it was touched
def _read(path: str, size: int, most_blocks: int | None, state: tuple[int, ...]) -> str:
    step = max(_BLOCK, size // most_blocks) if most_blocks else _BLOCK
    with open(path, "rb") as file:
        blocks = (os.pread(file.fileno(), _BLOCK, start) for start in range(0, size, step))
        return of_bytes(chain([b"%d" % size], blocks))
