"""Hands the layer's paths to the libraries that open their files in native code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ..patches import Function, argument, around, around_class, on_import, with_argument
from ..settings import TEMPORARY, mark, settings
from .redirection import absolute, layer, real_files, require_private

# Each takes the script's path and the call's arguments, and returns the path to use.
Use = Callable[[str, Any, dict[str, Any]], str]


def _read(path: str, *_: Any) -> str:
    return layer().to_list(path)


def _write(path: str, *_: Any) -> str:
    return layer().to_write(path, keep=False)


def _update(path: str, *_: Any) -> str:
    """Of a file or a whole folder, which may have to be made."""
    if os.path.isdir(layer().to_read(path)):
        return layer().to_alter(path, whole=True)
    return layer().to_write(path)


def _by_mode(position: int) -> Use:
    def use(path: str, args: Any, kwargs: dict[str, Any]) -> str:
        mode = argument(args, kwargs, position, "mode", None) or "r"
        if mode in ("r", "rb"):
            return _read(path)
        return _write(path) if mode in ("w", "wb") else _update(path)

    return use


# By module: the callable, the position and name of its path, and what it does with it.
_CALLS: dict[str, list[tuple[str, int, str, Use]]] = {
    "torch.serialization": [("save", 1, "f", _write), ("load", 0, "f", _read)],
    "torch.jit": [
        ("save", 1, "f", _write),
        ("load", 0, "f", _read),
        ("ScriptModule.save", 1, "f", _write),
        ("RecursiveScriptModule.save", 1, "f", _write),
    ],
    "torch.export": [("save", 1, "f", _write), ("load", 0, "f", _read)],
    "torch.distributed.rendezvous": [("FileStore", 0, "file_name", _update)],
    "safetensors": [("serialize_file", 1, "filename", _write), ("safe_open", 0, "filename", _read)],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", _write),
        ("Tokenizer.from_file", 0, "path", _read),
        ("models.Model.save", 1, "folder", _update),
    ],
    "huggingface_hub.file_download": [("xet_get", 0, "incomplete_path", _write)],
    "h5py": [("File.__init__", 1, "name", _by_mode(2))],
    "pyarrow": [
        ("OSFile", 0, "path", _by_mode(1)),
        ("memory_map", 0, "path", _by_mode(1)),
        ("create_memory_map", 0, "path", _write),
        ("output_stream", 0, "source", _write),
        ("input_stream", 0, "source", _read),
        ("CompressedOutputStream", 0, "stream", _write),
    ],
    "pyarrow.ipc": [
        ("RecordBatchFileWriter.__init__", 1, "sink", _write),
        ("RecordBatchStreamWriter.__init__", 1, "sink", _write),
        ("RecordBatchFileReader.__init__", 1, "source", _read),
        ("RecordBatchStreamReader.__init__", 1, "source", _read),
    ],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", _write),
        ("ParquetFile.__init__", 1, "source", _read),
        ("read_table", 0, "source", _read),
    ],
    "pyarrow.feather": [("write_feather", 1, "dest", _write), ("read_table", 0, "source", _read)],
    "pyarrow.csv": [
        ("write_csv", 1, "output_file", _write),
        ("CSVWriter", 0, "sink", _write),
        ("read_csv", 0, "input_file", _read),
    ],
    "pyarrow.json": [("read_json", 0, "input_file", _read)],
    "pyarrow.orc": [("ORCWriter.__init__", 1, "where", _write)],
    "pyarrow.dataset": [("write_dataset", 1, "base_dir", _update), ("dataset", 0, "source", _read)],
}
# Caches that native code and compilers fill, with no call to redirect.
_MOVED_CACHES = ("HF_XET_CACHE", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def install() -> None:
    for name in _MOVED_CACHES:
        os.environ[name] = os.path.join(settings().folder, TEMPORARY, name.lower())
    for module, calls in _CALLS.items():
        on_import(module, functools.partial(_redirect_all, calls))
    on_import("sqlite3.dbapi2", lambda module: around(module, "connect")(_connect))
    on_import("pyarrow.fs", _guard_arrow_file_system)
    sys.addaudithook(_refuse_other_files)


def _redirect_all(calls: list[tuple[str, int, str, Use]], module: Any) -> None:
    for dotted, position, path_name, use in calls:
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda found, each: getattr(found, each, None), owners, module)
        replacement = functools.partial(_call, position, path_name, use)
        if isinstance(getattr(owner, name, None), type):
            around_class(owner, name, replacement)
        else:
            around(owner, name)(replacement)


def _call(position: int, name: str, use: Use, original: Function, /, *args: Any, **kw: Any) -> Any:
    given = argument(args, kw, position, name, None)
    if isinstance(given, (str, bytes, os.PathLike)):
        path = os.fsdecode(given).removeprefix("file://")
        if "://" not in path:
            with real_files():
                path = absolute(os.path.expanduser(path))
                stored = use(path, args, kw)
            if use is not _read or stored != path:
                value = Path(stored) if isinstance(given, Path) else stored
                args, kw = with_argument(args, kw, position, name, value)
    return original(*args, **kw)


def _guard_arrow_file_system(module: Any) -> None:
    """Arrow's native callers go round these methods, and are in the table above."""
    reads = ("open_input_file", "open_input_stream")
    uses: dict[str, Use] = dict.fromkeys(reads, _read)
    uses |= {"open_output_stream": _write, "open_append_stream": _update}

    class LocalFileSystem(module.LocalFileSystem):
        def create_dir(self, path: str, **_: Any) -> None:
            os.makedirs(path, exist_ok=True)

    for name, use in uses.items():
        around(LocalFileSystem, name)(functools.partial(_call, 1, "path", use))

    @around(LocalFileSystem, "delete_file", "delete_dir", "delete_dir_contents")
    @around(LocalFileSystem, "move", "copy_file")
    def refuse(original: Function, system: Any, *args: Any, **kwargs: Any) -> Any:
        for path in (*args, *kwargs.values()):
            if isinstance(path, (str, os.PathLike)):
                require_private(path)
        return original(system, *args, **kwargs)

    around_class(module, "LocalFileSystem", lambda _, **options: LocalFileSystem(**options))


def _connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
    if path := _database_file(database):
        with real_files():
            path = absolute(path)
            for companion in (f"{path}-wal", f"{path}-journal"):  # they hold part of its content
                if os.path.isfile(layer().to_read(companion)):
                    layer().to_write(companion)
            stored = layer().to_write(path)
        name = os.fsdecode(database)
        is_uri = name.startswith("file:")
        database = f"file:{quote(stored)}?{urlsplit(name).query}" if is_uri else stored
    connection = original(database, *args, **kwargs)
    connection.set_authorizer(_refuse_to_attach)
    return connection


def _database_file(database: Any) -> str:
    """Empty for a database in memory."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        parts = urlsplit(name)
        name = "" if "mode=memory" in parts.query else unquote(parts.path)
    return "" if name == ":memory:" else name


def _refuse_to_attach(action: int, name: str | None, *_: Any) -> int:
    """ATTACH and VACUUM INTO name a file in SQL. The name is None where it is a parameter."""
    sqlite3 = sys.modules["sqlite3"]
    is_file = action == sqlite3.SQLITE_ATTACH and (name is None or _database_file(name))
    if is_file:
        mark("refused-SQLite's ATTACH")
    return int(sqlite3.SQLITE_DENY if is_file else sqlite3.SQLITE_OK)


def _refuse_other_files(event: str, args: tuple[Any, ...]) -> None:
    if event == "sqlite3.connect" and (path := _database_file(args[0])):
        require_private(path)
    if event == "socket.bind" and isinstance(args[1], str) and args[1][:1] not in ("", "\0"):
        require_private(args[1])
