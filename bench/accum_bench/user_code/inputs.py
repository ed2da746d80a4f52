"""Notes each module that the user's code imports and each file that it opens, as it does so."""

import os
import sys
import threading
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import accum_bench
import accum_impls
from accum_bench.results import digests
from accum_bench.results.schema import Source
from accum_bench.user_code import loader

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = os.path.dirname(threading.__file__) + os.sep
_OURS = (*accum_bench.__path__, *accum_impls.__path__)
_NO_INPUTS = ("/proc", "/sys", "/dev/fd", "/etc", "~/.cache", "~/.triton")

_active: list["Recorder"] = []
_thread = threading.local()


class Recorder:
    """Digests are taken at the moment of reading, so that a later edit cannot pass for it."""

    def __init__(self, scratch: Path) -> None:
        places = map(os.path.expanduser, _NO_INPUTS)
        elsewhere = (each for each in places if not Path.cwd().is_relative_to(each))
        self._ignored = [*_OURS, *elsewhere, str(scratch)]
        self._code: set[str] = set()  # the files whose frames count as the user's
        self._packages: set[Path] = set()  # installed ones that a command named
        self._written: set[str] = set()
        self._writable: set[str] = set()  # opened to read and write, which may never happen
        self._seen: set[tuple[str, str]] = set()
        self._new: list[tuple[str, str]] = []

    def take(self, working_folder: Path) -> list[Source]:
        """What was read since the last call, without data that the code writes or removes."""
        new, self._new = self._new, []
        if not new:
            return []
        modules = {  # without getattr, which would load a lazy module
            object.__getattribute__(module, "__dict__").get("__file__"): name
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType) and not name.startswith(loader.FILE_PREFIX)
        }
        sources = []
        for path, digest in new:
            if path not in self._code and (path in self._written or not os.path.exists(path)):
                continue
            shown = _shown(path, working_folder)
            name = f"the file {shown}"
            if _package_of(path) == Path(path):
                name = f"the package {Path(path).stem}"
            elif path in self._code and path in modules:  # by name, as another file may shadow it
                name = f"the module {modules[path]}"
            is_writable = path in self._writable
            sources.append(Source(name=name, sha256=digest, path=shown, is_writable=is_writable))
        return sources

    def note(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(args[0], "co_name", "") == "<module>":
            self._imported(args[0].co_filename)
        elif event == "import" and isinstance(args[1], str):  # a compiled extension
            self._imported(args[1])
        elif event == "os.rename":
            self._written.add(os.path.abspath(os.fsdecode(args[1])))
        elif event == "open" and not isinstance(args[0], int):
            self._opened(os.path.abspath(os.fsdecode(args[0])), args[2])

    def _imported(self, path: str) -> None:
        if not os.path.isfile(path) or _is_standard(path):
            return
        callers, package = _callers(), _package_of(path)
        is_named = callers[:1] == [loader.__file__]
        if package is None:
            if (is_named or self._code.intersection(callers)) and self._is_input(path, is_named):
                self._code.add(path)
                self._add(path)
            return
        if is_named:
            self._packages.add(package)
        if package in self._packages:
            self._code.add(path)
        # torch is too large to read, and the header has its version.
        if (is_named or self._code.intersection(callers[:1])) and package.name != "torch":
            self._add(str(package))

    def _opened(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC) or (flags & os.O_CREAT and not os.path.exists(path)):
            self._written.add(path)
        elif (
            path not in self._writable
            and not (path.endswith(".pyc") or ".egg-info" in path or _is_standard(path))
            and _package_of(path) in (None, *self._packages)
            and os.path.isfile(path)
            and self._is_input(path, is_named=False)
            and self._code.intersection(_callers())
            and not _is_for_python_itself()
        ):
            self._add(path)
            if flags & os.O_RDWR:
                self._writable.add(path)

    def _is_input(self, path: str, is_named: bool) -> bool:
        folders = filter(None, (*self._ignored, os.environ.get("TORCHINDUCTOR_CACHE_DIR")))
        is_ignored = path.startswith(tuple(each + os.sep for each in folders))
        return is_named or not (is_ignored or path in self._written)

    def _add(self, path: str) -> None:
        if os.path.isdir(path) and any(path == each for each, _ in self._seen):
            return  # a package is read once, and not for each of its modules
        if (entry := (path, digests.of_path(Path(path)))) not in self._seen:
            self._seen.add(entry)
            self._new.append(entry)


@contextmanager
def recorded(scratch: Path, is_needed: bool = True) -> Iterator[Recorder]:
    """Without code of the user's it is not needed, and then costs a timed step nothing."""
    if is_needed:
        _install_hook()
    _active.append(recorder := Recorder(scratch))
    try:
        yield recorder
    finally:
        _active.remove(recorder)


@cache  # an audit hook cannot be removed
def _install_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if event not in ("open", "exec", "import", "os.rename") or not _active:
        return
    if not getattr(_thread, "is_in_hook", False):  # taking a digest opens files too
        _thread.is_in_hook = True
        try:
            _active[-1].note(event, args)
        finally:
            _thread.is_in_hook = False


def _stack() -> Iterator[str]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename != __file__:
            yield frame.f_code.co_filename


def _callers() -> list[str]:
    """The files on the stack, innermost first, without the import system and its like."""
    return [each for each in _stack() if not (each.startswith("<") or _is_standard(each))]


def _is_for_python_itself() -> bool:
    """The import system and tracebacks open source files, but not in every run."""
    opener = next(_stack())
    return "importlib._bootstrap" in opener or opener == tokenize.__file__


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and _package_of(path) is None


@cache
def _package_of(path: str) -> Path | None:
    """The installed package, or single module, that this file belongs to."""
    places = (Path(path), *Path(path).parents)
    return next((each for each in places if each.parent.name in _PACKAGE_FOLDERS), None)


def _shown(path: str, working_folder: Path) -> str:
    """With as little of this machine's folders as will find it again, since results are shared."""
    for root, start in ((working_folder, ""), (Path.home(), "~")):
        if Path(path).is_relative_to(root):
            return str(start / Path(path).relative_to(root))
    return path
