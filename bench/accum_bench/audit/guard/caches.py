"""The libraries' download and compile caches, and how a run's new entries are added to them.

The script never writes to a cache. The probe sets a copy of each finished download aside, under
the download's own path, and only those copies are candidates.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from accum_bench.audit.probe.files.downloads import TRITON_KERNELS

# Contents come before the names that lead to them, so that a reader never finds a loose end.
_HUB = ("*s--*/blobs/*", "*s--*/snapshots/*/**/*", "*s--*/refs/**/*", "*s--*/*")


@dataclass(frozen=True)
class Cache:
    path: Path
    files: tuple[str, ...]  # globs for the places where its library puts a download
    folder_with: str = ""  # the file that marks a folder as one download

    def adopt(self, downloads: Path) -> Iterator[Path]:
        """Adds those of a run's downloads that are new here, and yields each one's path."""
        image = downloads / self.path.relative_to(os.sep)
        found = [each for glob in self.files for each in image.glob(glob)]
        entries = [each for each in found if each.is_symlink() or each.is_file()]
        if self.folder_with:
            entries += [each.parent for each in image.glob(f"*/{self.folder_with}")]
        for entry in entries:
            target = self.path / entry.relative_to(image)
            is_direct = all(_has_no_link(each.parent) for each in (entry, target))
            if is_direct and not os.path.lexists(target) and self._leads_inside(entry, target):
                _add(entry, target)
                yield target

    def _leads_inside(self, entry: Path, target: Path) -> bool:
        if not entry.is_symlink():
            return True
        end = Path(os.path.normpath(target.parent / os.readlink(entry)))
        return end.is_relative_to(self.path) and end.is_file()


def _has_no_link(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _add(entry: Path, target: Path) -> None:
    """Whole or not at all. Unlike a rename, a link fails if another job was there first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if entry.is_symlink():
        target.symlink_to(os.readlink(entry))
        return
    with tempfile.TemporaryDirectory(".incomplete", ".", target.parent) as unfinished:
        moved = shutil.move(entry, unfinished)
        if os.path.isdir(moved):
            os.rename(moved, target)  # which fails on a folder that holds anything
        else:
            os.link(moved, target)


def caches(command: list[str]) -> list[Cache]:
    """Each where its library would look for it."""
    variables = dict(os.environ)
    if os.path.basename(command[0]) == "env":
        settings = itertools.takewhile(lambda word: "=" in word, command[1:])
        variables.update(word.partition("=")[::2] for word in settings)

    def folder(names: str, default: str | Path) -> Path:
        given = next(filter(None, map(variables.get, names.split())), default)
        return Path(os.path.realpath(os.path.expandvars(os.path.expanduser(given))))

    root = folder("XDG_CACHE_HOME", "~/.cache")
    hf, torch = folder("HF_HOME", root / "huggingface"), folder("TORCH_HOME", root / "torch")
    datasets = folder("HF_DATASETS_CACHE", hf / "datasets")
    return [
        Cache(folder("HF_HUB_CACHE HUGGINGFACE_HUB_CACHE", hf / "hub"), _HUB),
        Cache(folder("HF_DATASETS_DOWNLOADED_DATASETS_PATH", datasets / "downloads"), ("*",)),
        Cache(folder("", torch / "hub"), ("checkpoints/*",), "hubconf.py"),
        Cache(
            folder("TRITON_CACHE_DIR", folder("TRITON_HOME", "~") / ".triton/cache"),
            (TRITON_KERNELS,),
        ),
    ]
