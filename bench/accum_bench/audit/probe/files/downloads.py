"""Sets a copy of each finished download aside, for the auditor to add to the real cache.

A download by a known library is copied at once, since the script may go on to change the file. What
other code has added to a cache is told by its place, and copied when the script stops.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..patches import Function, argument, around, on_import
from ..settings import DOWNLOADS, SETTINGS_FILE, settings
from .layer import is_within

_UNFINISHED = (".incomplete", ".partial", ".lock", ".tmp")
TRITON_KERNELS = "?" * 52 + "/*"  # in folders that are named by a hash
_saved: set[str] = set()


def install() -> None:
    on_import("huggingface_hub.file_download", _watch_hub)
    on_import("datasets.utils.file_utils", _watch_datasets)
    on_import("torch.hub", _watch_torch_hub)
    on_import("torch", _watch_saves)
    atexit.register(keep_other_entries)


def keep_other_entries() -> None:
    """Those of downloaders that the probe does not know, and Triton's kernels."""
    started = os.stat(os.path.join(settings().folder, SETTINGS_FILE)).st_mtime_ns

    def is_new(path: Path) -> bool:
        return path.lstat().st_mtime_ns > started

    for cache in map(Path, settings().caches):
        with contextlib.suppress(OSError):
            entries = [*cache.glob("checkpoints/*"), *cache.glob(TRITON_KERNELS)]
            for repository in cache.glob("*s--*"):
                files = [each for each in repository.rglob("*") if not each.is_dir()]
                # A file that is saved beside a model's own would be loaded in place of them.
                is_all_new = all(is_new(each) and not each.is_symlink() for each in files)
                entries += [
                    e for e in files if is_all_new or e.is_symlink() or e.parent.name == "blobs"
                ]
            for entry in filter(is_new, entries):
                is_kept = os.path.lexists(os.path.join(settings().folder, DOWNLOADS) + str(entry))
                if not (is_kept or entry.name.endswith(_UNFINISHED) or str(entry) in _saved):
                    _keep(entry)


def _watch_saves(torch: Any) -> None:
    @around(torch, "save")
    def save(original: Function, *args: Any, **kwargs: Any) -> Any:
        file = argument(args, kwargs, 1, "f", None)
        path = getattr(file, "name", None) if hasattr(file, "write") else file
        if isinstance(path, (str, Path)):
            _saved.add(os.path.realpath(path))  # an untrained checkpoint is no download
        return original(*args, **kwargs)


def _watch_hub(module: Any) -> None:
    @around(module, "_download_to_tmp_and_move")
    def blob(original: Function, *args: Any, **kwargs: Any) -> Any:
        path = argument(args, kwargs, 1, "destination_path", None)
        was_there = os.path.lexists(path)
        result = original(*args, **kwargs)
        if not was_there:
            _keep(path)
        return result

    @around(module, "_create_symlink")
    def pointer(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        repository = Path(argument(args, kwargs, 0, "src", None)).parent.parent
        path = argument(args, kwargs, 1, "dst", None)
        _keep(path)
        with contextlib.suppress(OSError):
            for ref in filter(Path.is_file, repository.glob("refs/**/*")):
                commit = os.fsdecode(ref.read_bytes())
                if commit and is_within(str(path), f"{repository}/snapshots/{commit}"):
                    _keep(ref)
        return result


def _watch_datasets(module: Any) -> None:
    fetched: set[str] = set()

    @around(module, "fsspec_get")
    def fetch(original: Function, *args: Any, **kwargs: Any) -> Any:
        file = argument(args, kwargs, 1, "temp_file", None)
        fetched.add(file.name.removesuffix(".incomplete"))
        return original(*args, **kwargs)

    @around(module, "get_from_cache")
    def file(original: Function, *args: Any, **kwargs: Any) -> Any:
        if (path := original(*args, **kwargs)) in fetched:
            fetched.discard(path)
            _keep(path)
            _keep(f"{path}.json")
        return path


def _watch_torch_hub(module: Any) -> None:
    @around(module, "download_url_to_file")
    def file(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _keep(os.path.expanduser(argument(args, kwargs, 1, "dst", None)))
        return result

    @around(module, "_get_cache_or_reload")
    def repository(original: Function, *args: Any, **kwargs: Any) -> Any:
        before = set(Path(module.get_dir()).glob("*"))
        if Path(path := original(*args, **kwargs)) not in before:
            _keep(path)
        return path


def _keep(given: str | Path) -> None:
    folder, name = os.path.split(given)
    path = os.path.join(os.path.realpath(folder), name)
    if not any(is_within(path, cache) for cache in settings().caches):
        return
    store = os.path.join(settings().folder, DOWNLOADS)
    # With no room for the copy, the next run downloads it again.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=store) as unfinished:
        copy = os.path.join(unfinished, name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.copytree(path, copy, symlinks=True)
        else:
            shutil.copy(path, copy, follow_symlinks=False)
        os.makedirs(os.path.dirname(store + path), exist_ok=True)
        os.rename(copy, store + path)
