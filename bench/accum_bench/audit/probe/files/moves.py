"""Renames that work among the real files, and that a guard turns into moves between devices.

An overlay in a user namespace also refuses to rename a folder of its lower layer in that way.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from typing import Any

from ..patches import Function, Replaced
from .layer import failure


def install() -> None:
    for name in ("rename", "replace"):
        Replaced(os, name, rename).install(os)


def rename(original: Function, src: Any, dst: Any, **folders: int | None) -> None:
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(each is not None for each in folders.values()):
            raise
        _move(original, os.fsdecode(src), os.fsdecode(dst))


def _move(original: Function, source: str, target: str) -> None:
    """A copy is made beside the target, so that the kernel still judges the last step."""
    is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
    if is_folder and os.path.ismount(source):
        raise failure(errno.EBUSY)
    beside = os.path.realpath(os.path.dirname(target.rstrip(os.sep)))
    copy = os.path.join(beside, f".moved-{os.urandom(8).hex()}")
    remove: Function = shutil.rmtree if is_folder else os.remove
    if is_folder:
        shutil.copytree(source, copy, symlinks=True)
    else:
        shutil.copy2(source, copy, follow_symlinks=False)
    try:
        original(copy, target)
    except OSError:
        remove(copy)
        raise
    remove(source)
