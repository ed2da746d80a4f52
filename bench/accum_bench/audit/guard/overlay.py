"""Gives this process and its children a root of their own, with an overlay on every mount.

The new root starts empty. A real folder gets into it as an overlay's lower layer or read-only,
unless it is named as writable, so a mount that fails here cannot leave anything open to writes.
"""

import contextlib
import os
import re
import shutil
import stat
import struct
from pathlib import Path

from accum_bench.audit.guard.libc import call
from accum_bench.audit.probe.files.layer import is_within, name_for

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
_AT_CWD, _AT_RECURSIVE, _READ_ONLY, _DETACH = -100, 0x8000, 1, 2
_LARGEST_COPY = 2**24


def enter(layers: str, writable: list[str], work: list[str]) -> None:
    """`work` are the paths where the script is likely to write."""
    here = os.getcwd()
    is_privileged = _unshare()
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)
    root = _Root(layers, is_privileged, work)
    root.place("/")
    _mount("tmpfs", root.path + layers, "tmpfs")  # an overlay cannot show its own upper layer
    for path in writable:
        _mount(path, root.path + path, None, _BIND)
    for path in _sockets():
        with contextlib.suppress(OSError):  # nothing listens on a socket's image in an overlay
            if stat.S_ISSOCK(os.stat(path).st_mode):
                root.bind_read_only(os.path.realpath(path))
    os.chdir(root.path)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
    os.chdir(here)


def _unshare() -> bool:
    """Whether that took no user namespace."""
    with contextlib.suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_USER | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


class _Root:
    def __init__(self, layers: str, is_privileged: bool, work: list[str]) -> None:
        self._mounts = _mount_points()
        self._layers, self._is_privileged, self._work = layers, is_privileged, work
        self._memory, holder = f"{layers}/memory", f"{layers}/holder"
        for folder in (self._memory, holder):
            os.mkdir(folder)
            _mount("tmpfs", folder, "tmpfs")
        _mount(None, holder, None, _UNBINDABLE)  # or a bind above it would copy the new root
        self.path = f"{holder}/root"
        os.mkdir(self.path)

    def place(self, path: str) -> None:
        """With the mounts below it."""
        below = [each for each in self._mounts if each != path and is_within(each, path)]
        if path == "/proc":
            return _mount(path, self.path + path, None, _BIND | _RECURSIVE)
        if path == "/sys":
            return self.bind_read_only(path)
        # A device stays writable on a read-only mount.
        is_stored = not is_within(path, "/dev") or is_within(path, "/dev/shm")
        if not is_stored or os.statvfs(path).f_flag & os.ST_RDONLY:
            self.bind_read_only(path)
        elif not os.path.isdir(path):
            self._copy_or_bind(path)
        elif not self._overlay(path):
            if below and os.access(path, os.R_OK):
                return self._rebuild(path)
            self.bind_read_only(path)
        for mount in below:
            is_nearest = not any(each != mount and is_within(mount, each) for each in below)
            if is_nearest and os.path.exists(mount):
                self.place(mount)
        return None

    def bind_read_only(self, path: str) -> None:
        _mount(path, self.path + path, None, _BIND | _RECURSIVE)
        attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        call("mount_setattr", _AT_CWD, self.path + path, _AT_RECURSIVE, attributes, len(attributes))

    def _overlay(self, path: str) -> bool:
        # Memory serves where the scratch folder cannot be an upper layer, as on Docker's own
        # overlay. NCCL pins what it maps from /dev/shm, which a file on a disk does not allow.
        stores = [self._memory] if path == "/dev/shm" else [self._layers, self._memory]
        features = "redirect_dir=on,metacopy=on" if self._is_privileged else "userxattr"
        for store in stores:
            layer = f"{store}/{name_for(path)}"
            folders = {"lowerdir": path, "upperdir": f"{layer}/upper", "workdir": f"{layer}/work"}
            os.makedirs(folders["workdir"])
            self._make_upper(path, folders["upperdir"])
            # Descriptors, since the options have no way to quote every name.
            opened = {name: os.open(each, os.O_PATH) for name, each in folders.items()}
            options = [f"{name}=/proc/self/fd/{each}" for name, each in opened.items()]
            options += [features, "index=off", "volatile"]
            try:
                _mount("overlay", self.path + path, "overlay", 0, ",".join(options))
                return True
            except OSError:
                os.rename(layer, f"{layer}.failed")
            finally:
                for each in opened.values():
                    os.close(each)
        return False

    def _make_upper(self, path: str, upper: str) -> None:
        """A user namespace cannot copy up a folder of another owner or group, so these are made."""
        folders = {Path(path)}
        if not self._is_privileged:
            folders |= {up for each in self._work for up in (Path(each), *Path(each).parents)}
        for folder in sorted(folders):
            if folder.is_relative_to(path) and os.path.isdir(folder):
                copy = Path(upper, folder.relative_to(path))
                copy.mkdir()
                copy.chmod(folder.stat().st_mode | stat.S_IRWXU)

    def _rebuild(self, path: str) -> None:
        """Entry by entry: a user namespace may not overlay a folder that has mounts below it."""
        os.makedirs(upper := f"{self._layers}/{name_for(path)}/upper")
        _mount(upper, self.path + path, None, _BIND)
        for entry in os.scandir(path):
            target = Path(self.path + entry.path)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if entry.is_symlink():
                    target.symlink_to(os.readlink(entry))
                    continue
                if entry.is_dir():
                    target.mkdir()
                elif entry.path not in self._mounts and _copied(entry.path, str(target)):
                    continue
                else:
                    target.touch()
                self.place(entry.path)

    def _copy_or_bind(self, path: str) -> None:
        """An overlay takes only folders."""
        if _copied(path, copy := f"{self._layers}/{name_for(path)}"):
            _mount(copy, self.path + path, None, _BIND)
        else:
            self.bind_read_only(path)


def _copied(path: str, copy: str) -> bool:
    is_small_file = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_COPY
    if is_wanted := is_small_file and os.access(path, os.R_OK | os.W_OK):
        shutil.copy2(path, copy)
    return is_wanted


def _mount(
    source: str | None, target: str, kind: str | None, flags: int = 0, options: str | None = None
) -> None:
    call("mount", source, target, kind, flags, options)


def _mount_points() -> list[str]:
    escaped = {line.split(b" ")[4] for line in _lines("/proc/self/mountinfo")}
    return sorted(
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), each))
        for each in escaped
    )


def _sockets() -> set[str]:
    names = (line.split(maxsplit=7)[-1] for line in _lines("/proc/net/unix"))
    return {os.fsdecode(name) for name in names if name.startswith(b"/")}


def _lines(path: str) -> list[bytes]:
    return list(filter(None, Path(path).read_bytes().split(b"\n")))
