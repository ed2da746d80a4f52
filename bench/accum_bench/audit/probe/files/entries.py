"""What os.scandir gives a script whose files are redirected."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Any

from ..patches import Function


class Entry:
    """Like os.DirEntry, which would follow a link among the real files."""

    def __init__(self, stored: os.DirEntry[Any], shown: Any, folder: str) -> None:
        self.name, self.path = stored.name, os.path.join(shown, stored.name)
        self._stored, self._absolute = stored, os.path.join(folder, os.fsdecode(stored.name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks, self._stored.is_dir)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks, self._stored.is_file)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False, self._stored.is_symlink)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Function, follow: bool, as_stored: Function) -> bool:
        if not self._stored.is_symlink():  # which the listing tells, so a walk stays quick
            return bool(as_stored())
        try:
            return bool(kind(self.stat(follow_symlinks=follow).st_mode))
        except FileNotFoundError:
            return False


class Entries(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Entries:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close
