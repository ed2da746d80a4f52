"""Sends the usual writers through the overlay, so that the user's files stay as they are."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from typing import Any

from . import overlay
from .patching import Function, argument, around, on_import, with_argument

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_thread = threading.local()


def install() -> None:
    builtins.open = io.open = _Guarded(io, "open", _open)
    replacements: dict[Function, tuple[str, ...]] = {
        _open_descriptor: ("open",),
        _remove: ("remove", "unlink", "rmdir"),
        _rename: ("rename", "replace"),
        _make_folder: ("mkdir",),
        _link: ("link", "symlink"),
        _truncate: ("truncate",),
        _set_attributes: ("chmod", "chown", "utime"),
        _status: ("stat", "lstat"),
        _list: ("listdir", "scandir"),
    }
    for replacement, names in replacements.items():
        for name in names:
            original, guarded = getattr(os, name), _Guarded(os, name, replacement)
            setattr(os, name, guarded)
            for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in abilities:
                    abilities.add(guarded)
    sys.addaudithook(_refuse_what_slipped_past)
    on_import("torch", _guard_torch_savers)
    on_import("safetensors", lambda module: _guard_writer(module, "serialize_file", "filename"))
    on_import("tokenizers", lambda module: _guard_writer(module.Tokenizer, "save", "path"))


@contextlib.contextmanager
def _unguarded() -> Iterator[None]:
    """The guard's own calls see the files as they are."""
    _thread.is_inside = True
    try:
        yield
    finally:
        _thread.is_inside = False


class _Guarded:
    """Not a function: pathlib keeps these as class attributes, where a function would bind."""

    def __init__(self, module: Any, name: str, replacement: Function) -> None:
        self._original, self._replacement = getattr(module, name), replacement
        functools.update_wrapper(self, self._original)
        self.__module__, self._name = module.__name__, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_inside", False):
            return self._original(*args, **kwargs)
        with _unguarded():
            return self._replacement(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _resolved(path: Any, folder: int | None = None, *, follow: bool = True) -> str:
    """Empty for a descriptor, or anything else that is not a path."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return ""
    path = os.fsdecode(path)
    if folder is not None:
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)
    parent, name = os.path.split(path.rstrip(os.sep))
    if follow or name in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), name)


def _open(original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("opener"):  # it decides what is opened, and os.open guards that
        _thread.is_inside = False
        _thread.has_opener = True
        try:
            return original(file, mode, *args, **kwargs)
        finally:
            _thread.has_opener = False
    if not (path := _resolved(file)):
        copy = None
    elif not set(mode) & set("wax+"):
        _require_not_removed(file)
        copy = overlay.to_read(path)
    elif "x" in mode and os.path.lexists(path) and path not in overlay.removed:
        copy = None  # and the call fails, as it should
    else:
        copy = overlay.to_write(path, keep_content="w" not in mode and "x" not in mode)
    if copy is None:
        return original(file, mode, *args, **kwargs)
    opened = original(copy, mode.replace("x", "w"), *args, **kwargs)
    raw: Any = getattr(getattr(opened, "buffer", opened), "raw", opened)
    raw.name = os.fspath(file)  # a script may go on to use it
    return opened


def _open_descriptor(original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    resolved = _resolved(path, kwargs.get("dir_fd"))
    if not flags & _WRITING:
        copy = overlay.to_read(resolved)
    elif flags & os.O_EXCL and os.path.lexists(resolved) and resolved not in overlay.removed:
        copy = None
    else:
        copy = overlay.to_write(resolved, keep_content=not flags & os.O_TRUNC)
    if copy is None:
        return original(path, flags, *args, **kwargs)
    return original(copy, flags & ~os.O_EXCL | os.O_CREAT, 0o600)


def _remove(original: Function, path: Any, *, dir_fd: int | None = None) -> None:
    if not overlay.is_users(resolved := _resolved(path, dir_fd, follow=False)):
        return original(path, dir_fd=dir_fd)
    if copy := overlay.to_read(resolved):
        os.remove(copy)
    return overlay.note_removed(resolved)


def _rename(original: Function, src: Any, dst: Any, **folders: int | None) -> None:
    source = _resolved(src, folders.get("src_dir_fd"), follow=False)
    target = _resolved(dst, folders.get("dst_dir_fd"), follow=False)
    if os.path.isdir(source) and (overlay.is_users(source) or overlay.is_users(target)):
        return overlay.note_removed(source)
    if os.path.islink(source) and overlay.is_users(target):
        return _remove(os.remove, source)
    destination = overlay.to_write(os.path.realpath(target)) or target
    if overlay.is_users(source):
        shutil.copyfile(overlay.to_read(source) or source, destination)
        return _remove(os.remove, source)
    if destination != target:
        shutil.move(source, destination)
        return None
    for folder, subfolders, files in os.walk(source):
        for name in (*subfolders, *files):
            overlay.note_created(target + os.path.join(folder, name)[len(source) :])
    return original(src, dst, **folders)


def _make_folder(original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    if _may_create(_resolved(path, kwargs.get("dir_fd"), follow=False)):
        original(path, *args, **kwargs)


def _link(original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    target = _resolved(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")), follow=False)
    if not _may_create(target):
        return
    source = _resolved(src, kwargs.get("src_dir_fd"))
    if original.__name__ == "link" and overlay.is_users(source) and not os.path.lexists(target):
        shutil.copyfile(source, target)  # a write to a hard link would reach the user's file
    else:
        original(src, dst, *args, **kwargs)


def _may_create(path: str) -> bool:
    """False where the script thinks it has removed what is there."""
    if not os.path.lexists(path):
        overlay.note_created(path)
    was_removed = path in overlay.removed
    overlay.removed.discard(path)
    return not was_removed


def _truncate(original: Function, path: Any, length: int) -> None:
    resolved = _resolved(path)
    original((resolved and overlay.to_write(resolved, keep_content=True)) or path, length)


def _set_attributes(original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
    resolved = _resolved(path, kwargs.get("dir_fd"), follow=kwargs.get("follow_symlinks", True))
    if not overlay.is_users(resolved):
        original(path, *args, **kwargs)


def _require_not_removed(path: Any, folder: int | None = None) -> None:
    if overlay.removed and _resolved(path, folder, follow=False) in overlay.removed:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _status(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    _require_not_removed(path, kwargs.get("dir_fd"))
    return original(path, *args, **kwargs)


def _list(original: Function, path: Any = os.curdir) -> Any:
    if not overlay.removed:
        return original(path)
    _require_not_removed(path)
    folder = _resolved(os.curdir, path) if isinstance(path, int) else _resolved(path or os.curdir)
    left = [
        entry
        for entry in original(path)
        if os.path.join(folder, os.fsdecode(getattr(entry, "name", entry))) not in overlay.removed
    ]
    return left if original.__name__ == "listdir" else _Entries(left)


class _Entries(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """What os.scandir returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close


def _refuse_what_slipped_past(event: str, args: tuple[Any, ...]) -> None:
    """For io.FileIO, and for names that were bound before the probe loaded."""
    if event not in ("open", "os.remove", "os.rename") or (
        event == "open" and not args[2] & _WRITING
    ):
        return
    if getattr(_thread, "is_inside", False) or getattr(_thread, "has_opener", False):
        return
    for given in args[: 2 if event == "os.rename" else 1]:
        path = _resolved(given, follow=event == "open")
        if path in overlay.removed or overlay.is_users(path):
            raise PermissionError(f"accum-bench audit does not let the script change {path}")
        if path and not os.path.lexists(path):
            overlay.note_created(path)


def _guard_torch_savers(torch: Any) -> None:
    jit = torch.jit
    for owner in (torch.serialization, jit, jit.ScriptModule, jit.RecursiveScriptModule):
        _guard_writer(owner, "save", "f")
    torch.save = torch.serialization.save
    on_import("torch.export", lambda module: _guard_writer(module, "save", "f"))


def _guard_writer(module: Any, name: str, path_name: str) -> None:
    """These open their file in native code."""

    @around(module, name)
    def write(original: Function, *args: Any, **kwargs: Any) -> Any:
        with _unguarded():
            path = _resolved(argument(args, kwargs, 1, path_name, None))
            copy = path and overlay.to_write(path)
        if copy:
            args, kwargs = with_argument(args, kwargs, 1, path_name, copy)
        return original(*args, **kwargs)
