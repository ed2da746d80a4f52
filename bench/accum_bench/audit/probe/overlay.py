"""Which files are the user's, where a write to one goes instead, and which files are new."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat

from .settings import COPIES, CREATED, settings

_LARGEST_COPY = 2**30
_open = open

removed: set[str] = set()  # still there, though this process thinks that it has removed them


def is_exempt(path: str) -> bool:
    folders = (settings().folder, *settings().caches, "/proc", "/sys")
    return f"{os.sep}__pycache__{os.sep}" in path + os.sep or any(
        (path + os.sep).startswith(folder + os.sep) for folder in folders
    )


def is_users(path: str) -> bool:
    """A file, link or folder that was there before the run."""
    try:
        mode = os.lstat(path).st_mode
    except (OSError, ValueError):
        return False
    is_stored = stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)
    return is_stored and not is_exempt(path) and not _is_new(path)


def note_created(path: str) -> None:
    """Before it is made, so that the auditor can remove it whenever the script is stopped."""
    if not is_exempt(path) and not os.path.exists(entry := _entry(CREATED, path)):
        with _open(entry, "wb") as file:
            file.write(os.fsencode(path))


def note_removed(path: str) -> None:
    removed.add(path)
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, subfolders, files in os.walk(path):
            removed.update(os.path.join(folder, name) for name in (*subfolders, *files))


def to_read(path: str) -> str | None:
    """The copy that has taken this file's writes, if there is one."""
    copy = _entry(COPIES, path)
    return copy if os.path.exists(copy) else None


def to_write(path: str, *, keep_content: bool = False) -> str | None:
    """The copy that takes this write, or None if the path itself may."""
    if not os.path.lexists(path):
        note_created(path)
    if os.path.isdir(path) or not is_users(path):
        return None
    copy = _entry(COPIES, path)
    if keep_content and not os.path.exists(copy) and path not in removed:
        if os.path.getsize(path) > _LARGEST_COPY:
            raise PermissionError(
                f"accum-bench audit cannot guard {path}: it is over 1 GiB, and is opened for "
                "update. Open it read-only."
            )
        with _open(path, "rb") as source, _open(unfinished := f"{copy}.{os.getpid()}", "wb") as to:
            shutil.copyfileobj(source, to)
        os.replace(unfinished, copy)
    removed.discard(path)
    with _open(_entry(COPIES, path) + ".path", "wb") as file:
        file.write(os.fsencode(path))
    return copy


def _is_new(path: str) -> bool:
    while not os.path.exists(_entry(CREATED, path)):
        if (parent := os.path.dirname(path)) == path:
            return False
        path = parent
    return True


def _entry(subfolder: str, path: str) -> str:
    return os.path.join(settings().folder, subfolder, hashlib.sha256(os.fsencode(path)).hexdigest())
