"""Sends Python's file calls through the layer, where the kernel gives the run no overlay."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..patches import Function, Replaced, argument, around_class, with_argument
from ..settings import LAYERS, mark, settings
from .entries import Entries, Entry
from .layer import Layer, failure
from .moves import rename

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_CHANGES = {"os.remove", "os.rmdir", "os.rename", "os.mkdir", "os.link", "os.symlink"}
_CHANGES |= {"os.truncate", "os.chmod", "os.chown", "os.utime"}


class _Thread(threading.local):
    sees_real_files = False
    has_opener = False


_thread = _Thread()
_opened: dict[int, tuple[str, str]] = {}  # a descriptor's stored path, and the script's


@functools.cache
def layer() -> Layer:
    run = settings()
    return Layer(os.path.join(run.folder, LAYERS), [run.folder])


def install() -> None:
    layer()
    builtins.open = io.open = sys.modules["_io"].open = _Redirected(io, "open", _open)  # type: ignore[attr-defined]
    around_class(io, "FileIO", _open_raw)
    replacements: dict[Function, tuple[str, ...]] = {
        _read: ("stat", "access", "chdir", "statvfs", "getxattr", "listxattr"),
        functools.partial(_read, follow=False): ("lstat", "readlink"),
        _alter: ("chmod", "chown", "utime", "setxattr", "removexattr"),
        functools.partial(_alter, follow=False): ("lchown",),
        _alter_open: ("fchmod", "fchown"),
        _open_descriptor: ("open",),
        _truncate: ("truncate",),
        _create: ("mkdir", "mkfifo", "mknod"),
        _remove: ("remove", "unlink", "rmdir"),
        _rename: ("rename", "replace"),
        _link: ("link",),
        _symlink: ("symlink",),
        _list: ("listdir",),
        _scan: ("scandir",),
        _working_directory: ("getcwd", "getcwdb"),
    }
    for replacement, names in replacements.items():
        for name in names:
            redirected = _Redirected(os, name, replacement)
            redirected.install(os, sys.modules["posix"])  # imports go through posix
    sys.addaudithook(_refuse_what_slipped_past)


@contextlib.contextmanager
def real_files() -> Iterator[None]:
    before, _thread.sees_real_files = _thread.sees_real_files, True
    try:
        yield
    finally:
        _thread.sees_real_files = before


def absolute(path: Any, folder: int | None = None) -> str:
    """Not normalised, since .. after a link is not the folder before it."""
    if isinstance(path, int):
        stored = os.readlink(f"/proc/self/fd/{path}")
        was, given = _opened.get(path, ("", ""))
        # A real file that the script has renamed still has its old name.
        return given if was == stored and os.path.isfile(stored) else layer().as_seen(stored)
    if not (path := os.fsdecode(path)):
        raise failure(errno.ENOENT)
    if os.path.isabs(path):
        return str(path)
    return os.path.join(layer().as_seen(os.getcwd()) if folder is None else absolute(folder), path)


class _Redirected(Replaced):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _thread.sees_real_files:
            return self.original(*args, **kwargs)
        _thread.sees_real_files = True
        try:
            return self.replacement(self.original, *args, **kwargs)
        except OSError as error:  # with the script's names for the files
            if args and not isinstance(args[0], int):
                error.filename = os.fspath(args[0])
            if error.filename2 and len(args) > 1:
                error.filename2 = os.fspath(args[1])
            raise
        finally:
            _thread.sees_real_files = False


def _open(original: Function, *args: Any, **kwargs: Any) -> Any:
    _thread.sees_real_files = False
    return _with_opener(original, 7, args, kwargs)


def _open_raw(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _with_opener(original, 3, args, kwargs)


def _with_opener(original: Function, position: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """os.open then redirects it, and the file keeps the script's name for it."""
    if argument(args, kwargs, position, "opener", None) is None:
        opener = functools.partial(os.open, mode=0o666)
        args, kwargs = with_argument(args, kwargs, position, "opener", opener)
    before, _thread.has_opener = _thread.has_opener, True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.has_opener = before


def _open_descriptor(
    original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> Any:
    path, follow = absolute(path, dir_fd), not flags & os.O_NOFOLLOW
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        stored = os.path.join(settings().folder, LAYERS)
    elif flags & os.O_CREAT and path.endswith(os.sep):
        raise failure(errno.EISDIR)
    elif flags & os.O_CREAT and flags & os.O_EXCL:
        stored = layer().to_create(path)
    else:
        stored = layer().to_read(path, follow=follow, may_create=bool(flags & os.O_CREAT))
        if flags & _WRITING or (flags & os.O_CREAT and not os.path.lexists(stored)):
            stored = layer().to_write(path, keep=not flags & os.O_TRUNC, follow=follow)
    descriptor = original(stored, flags, mode)
    _opened[descriptor] = stored, path
    return descriptor


def _read(original: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
    if isinstance(path, int):
        return original(path, *args, **kwargs)
    follow = kwargs.get("follow_symlinks", follow)
    try:
        stored = layer().to_read(absolute(path, kwargs.pop("dir_fd", None)), follow=follow)
    except OSError:
        if original.__name__ == "access":
            return False
        raise
    return original(_like(path, stored), *args, **kwargs)


def _alter(original: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
    if not _is_private(path):
        follow = kwargs.get("follow_symlinks", follow)
        path = layer().to_alter(absolute(path, kwargs.pop("dir_fd", None)), follow=follow)
    return original(path, *args, **kwargs)


def _alter_open(original: Function, fd: int, *args: Any, **kwargs: Any) -> Any:
    return _alter(getattr(os, original.__name__[1:]), fd, *args, **kwargs)


def _is_private(path: Any) -> bool:
    """A descriptor that was opened for reading can still change a real file's attributes."""
    if not isinstance(path, int):
        return False
    stored = os.readlink(f"/proc/self/fd/{path}")
    return not os.path.lexists(stored) or layer().is_writable(stored)


def _truncate(original: Function, path: Any, length: int) -> Any:
    if not isinstance(path, int):
        path = layer().to_write(absolute(path), keep=length > 0)
    return original(path, length)


def _create(
    original: Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
) -> Any:
    return original(layer().to_create(absolute(path, dir_fd)), *args, **kwargs)


def _remove(original: Function, path: Any, *, dir_fd: int | None = None) -> Any:
    return original(layer().to_remove(absolute(path, dir_fd)))


def _rename(original: Function, src: Any, dst: Any, **folders: int | None) -> None:
    source = absolute(src, folders.get("src_dir_fd"))
    rename(original, *layer().to_move(source, absolute(dst, folders.get("dst_dir_fd"))))


def _link(original: Function, src: Any, dst: Any, **options: Any) -> Any:
    source = absolute(src, options.pop("src_dir_fd", None))
    target = absolute(dst, options.pop("dst_dir_fd", None))
    # Python before 3.13 follows a link only when it has a descriptor to go by.
    follow = options.get("follow_symlinks", sys.version_info >= (3, 13))
    stored = layer().to_alter(source, follow=follow)  # a write must not reach the real file
    return original(stored, layer().to_create(target), follow_symlinks=False)


def _symlink(
    original: Function, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
) -> Any:
    return original(src, layer().to_create(absolute(dst, dir_fd)), *args, **kwargs)


def _list(original: Function, path: Any = None) -> Any:
    return original(_like(path, layer().to_list(absolute(os.curdir if path is None else path))))


def _scan(original: Function, path: Any = None) -> Any:
    path = os.curdir if path is None else path
    folder = absolute(path)
    stored = layer().to_list(folder)
    shown = "" if isinstance(path, int) else os.fspath(path)
    return Entries([Entry(each, shown, folder) for each in original(_like(path, stored))])


def _working_directory(original: Function) -> Any:
    return _like(stored := original(), layer().as_seen(os.fsdecode(stored)))


def _like(given: Any, path: str) -> str | bytes:
    return os.fsencode(path) if isinstance(given, bytes) else path


def _refuse_what_slipped_past(event: str, args: tuple[Any, ...]) -> None:
    """For functions that a module took from `os` or `io` before the probe loaded."""
    if event == "open":
        is_change = args[2] & (_WRITING | os.O_CREAT) and not _thread.has_opener
    else:
        is_change = event in _CHANGES
    if is_change and not _thread.sees_real_files:
        for path in args[:2] if event in ("os.rename", "os.link", "os.symlink") else args[:1]:
            if not isinstance(path, int):
                require_private(path)


def require_private(path: Any) -> None:
    """For a path that goes to the kernel as it is."""
    with real_files():
        reached = [os.path.realpath(each) for each in (path, os.path.dirname(path) or os.curdir)]
    if not all(layer().is_writable(os.fsdecode(each)) for each in reached):
        mark("refused-a write that it cannot redirect")
        raise PermissionError(f"accum-bench audit cannot redirect this write to {path}")
