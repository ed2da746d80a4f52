"""A private view of the file system, kept in the scratch folder and shared by a run's processes.

Before the script first changes a real folder, the folder gets a shadow: a scratch folder with a
placeholder, a marked link, for each real entry. From then on the shadow stands for it. The script's
calls are made on shadows, so the kernel gives their results and errors.

Every call in here has to see the real files.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator

_PLACEHOLDER = "/.//././"  # starts a placeholder's target, and changes nothing about where it leads
_NO_NAMES = ("", os.curdir, os.pardir)
_MOST_LINKS = 40


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


@functools.lru_cache(maxsize=2**14)
def name_for(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Layer:
    """Its methods take the script's absolute paths, and return those to hand to the kernel."""

    def __init__(self, store: str, writable: list[str]) -> None:
        self._store, self._writable = store, [store, "/proc", "/sys", *writable]
        self._direct: set[str] = set()  # real folders that a walk has reached by their own path

    def is_writable(self, stored: str) -> bool:
        return any(is_within(stored, folder) for folder in self._writable)

    def to_read(self, path: str, *, follow: bool = True, may_create: bool = False) -> str:
        parent, _, name = path.rpartition(os.sep)
        # Imports make most calls, and this spares them the walk.
        if parent in self._direct and name not in _NO_NAMES and not self._has_moved(parent):
            stored, target = self._look_up(parent, name)
            if not (target and follow):
                return stored
        folder, name = self._walk(path, follow or path.endswith(os.sep), may_create)
        if folder == parent and not self.is_writable(folder):
            self._direct.add(folder)
        return self._look_up(folder, name)[0] + _ending(path)

    def to_list(self, path: str) -> str:
        return self._current(self.to_read(path).rstrip(os.sep) or os.sep)

    def to_write(self, path: str, *, keep: bool = True, follow: bool = True) -> str:
        """For a call that creates a file or changes its content."""
        folder, name = self._walk(path, follow)
        stored, _ = self._look_up(folder, name)
        if not os.path.lexists(stored):
            return self._entry(folder, name) + _ending(path)
        if not self.is_writable(stored) and stat.S_ISREG(os.lstat(stored).st_mode):
            _require_access(stored)
            with self._locked():
                stored = os.path.join(self._shadow(folder), name)
                self._own(stored, keep=keep or path.endswith(os.sep))
        return stored + _ending(path)

    def to_alter(self, path: str, *, follow: bool = True, whole: bool = False) -> str:
        """For a call that changes attributes, or with `whole` anything below a folder."""
        folder, name = self._walk(path, follow or path.endswith(os.sep))
        stored, _ = self._look_up(folder, name)
        os.lstat(stored + _ending(path))
        if not self.is_writable(stored):
            if not name:
                raise failure(errno.EPERM)
            with self._locked():
                stored = os.path.join(self._shadow(folder), name)
                self._own(stored)
        if whole and is_within(stored, self._store):
            with self._locked():
                self._own_below(stored, files=True)
        return stored + _ending(path)

    def to_create(self, path: str) -> str:
        """For a call that fails if anything is there."""
        if os.path.lexists(self.to_read(path.rstrip(os.sep) or os.sep, follow=False)):
            raise failure(errno.EEXIST)
        return self._entry(*self._walk(path, False)) + _ending(path)

    def to_remove(self, path: str) -> str:
        """For a call that takes an entry away, or puts another in its place."""
        if (last := os.path.basename(path.rstrip(os.sep))) in _NO_NAMES:
            raise failure(errno.EINVAL if last == os.curdir else errno.EBUSY)
        entry = self._entry(*self._walk(path, False))
        if _stands_for_folder(entry):
            with self._locked():
                self._own(entry)
        return entry + _ending(path)

    def to_move(self, source: str, target: str) -> tuple[str, str]:
        for path in (source, target):  # the kernel finds both folders before anything else
            self._walk(path, False)
        for path in (source, target):  # this can move the other's folder
            if is_within(stored := self.to_remove(path).rstrip(os.sep), self._store):
                with self._locked():
                    self._own_below(stored, files=False)
        source, target = self.to_remove(source), self.to_remove(target)
        if is_within(source, self._store) and not is_within(target, self._store):
            with self._locked():  # no placeholder leaves the layer
                self._own(source.rstrip(os.sep))
                self._own_below(source.rstrip(os.sep), files=True)
        return source, target

    def as_seen(self, stored: str) -> str:
        """The script's path for a working directory or a descriptor."""
        if stored == self._store or not is_within(stored, self._store):
            return stored
        shadow, *rest = stored[len(self._store) + 1 :].split(os.sep, 1)
        return os.path.join(os.readlink(f"{self._store}/{shadow}.origin"), *rest)

    def _walk(self, path: str, follow: bool, may_create: bool = False) -> tuple[str, str]:
        """The stored folder that holds the last name, and that name, which is empty for /."""
        waiting, links = _names(path), 0
        trail = [(os.sep, "", os.sep)]  # for each step: its folder, its name and where it is stored
        while waiting:
            name, folder = waiting.pop(), trail[-1][2]
            if name in (os.curdir, os.pardir):
                os.stat(os.path.join(folder, os.curdir))
                if name == os.pardir and len(trail) > 1:
                    trail.pop()
                continue
            stored, target = self._look_up(folder, name)
            # A link in /proc can lead to a pipe or a removed file, where only the kernel can go.
            if target and folder.startswith("/proc/") and not os.path.lexists(target):
                target = None
            if target and (waiting or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                if target.endswith(os.sep) and not waiting:  # it can lead only to a folder
                    if may_create:
                        raise failure(errno.EISDIR)
                    waiting.append(os.curdir)
                waiting += _names(target)
                if os.path.isabs(target):
                    del trail[1:]
            else:
                trail.append((folder, name, stored))
        os.stat(os.path.join(trail[-1][0], os.curdir))
        return trail[-1][:2]

    def _look_up(self, folder: str, name: str) -> tuple[str, str | None]:
        """Where an entry is stored, and its target if it is a link."""
        stored = os.path.join(self._current(folder), name) if name else folder
        target = _target_of(stored)
        if target and target.startswith(_PLACEHOLDER):
            stored = target[len(_PLACEHOLDER) - 1 :]
            return stored, _target_of(stored)
        return stored, target

    def _current(self, folder: str) -> str:
        shadow = f"{self._store}/{name_for(folder)}"
        return shadow if os.access(shadow, os.F_OK) else folder

    def _has_moved(self, folder: str) -> bool:
        return os.access(f"{self._store}/{name_for(folder)}.moved", os.F_OK)

    def _entry(self, folder: str, name: str) -> str:
        if not self.is_writable(folder):
            _require_access(folder)
            with self._locked():
                folder = self._shadow(folder)
        return os.path.join(folder, name)

    def _shadow(self, folder: str) -> str:
        if self.is_writable(folder):
            return folder
        if not os.path.exists(shadow := f"{self._store}/{name_for(folder)}"):
            names = os.listdir(folder)
            shutil.rmtree(unfinished := f"{shadow}.part", ignore_errors=True)
            os.mkdir(unfinished)
            for name in names:
                os.symlink(_PLACEHOLDER + os.path.join(folder, name)[1:], f"{unfinished}/{name}")
            with contextlib.suppress(FileExistsError):
                os.symlink(folder, f"{shadow}.origin")
            os.rename(unfinished, shadow)
        return shadow

    def _own(self, entry: str, *, keep: bool = True) -> None:
        """Replaces a placeholder with a copy. That of a folder is its shadow."""
        if not (real := _real_of(entry)):
            return
        mode, copy = os.lstat(real).st_mode, f"{self._store}/copy"
        with contextlib.suppress(FileNotFoundError):
            os.remove(copy)
        if stat.S_ISDIR(mode):
            if self.is_writable(real):
                raise failure(errno.EBUSY)  # the run's folder, which is like a mount point
            copy = self._shadow(real)
            os.close(os.open(f"{copy}.moved", os.O_CREAT | os.O_WRONLY))
            os.remove(entry)
        elif stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and keep):
            shutil.copyfile(real, copy, follow_symlinks=False)
        elif stat.S_ISREG(mode):
            os.close(os.open(copy, os.O_CREAT | os.O_WRONLY))
        else:
            raise failure(errno.EPERM)
        os.rename(copy, entry)
        shutil.copystat(real, entry, follow_symlinks=False)

    def _own_below(self, entry: str, *, files: bool) -> None:
        """A real folder never moves, so that a working directory's real path is the script's."""
        if os.path.isdir(entry) and not os.path.islink(entry):
            for name in os.listdir(entry):
                if _stands_for_folder(child := os.path.join(entry, name)) or files:
                    self._own(child)
                self._own_below(child, files=files)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(f"{self._store}/lock", os.O_CREAT | os.O_WRONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may hold the descriptor too
            os.close(descriptor)


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split(os.sep)) if name]


def _ending(path: str) -> str:
    return os.sep if path.endswith(os.sep) else ""


def _target_of(stored: str) -> str | None:
    try:
        return os.readlink(stored)
    except OSError:
        return None


def _real_of(entry: str) -> str | None:
    target = _target_of(entry) or ""
    return target[len(_PLACEHOLDER) - 1 :] if target.startswith(_PLACEHOLDER) else None


def _stands_for_folder(entry: str) -> bool:
    real = _real_of(entry)
    return real is not None and os.path.isdir(real) and not os.path.islink(real)


def _require_access(real: str) -> None:
    if not os.access(real, os.W_OK):
        raise failure(errno.EACCES)
