"""Child programs, whose writes the probe can redirect only if they are Python."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from ..patches import Function, argument, around, on_import, with_argument
from ..settings import DENIED, FOLDER_VARIABLE, HIDDEN_ERRORS, TEMPORARY, mark, settings
from .redirection import absolute, layer, real_files, require_private

_PYTHON = re.compile(r"python[\d.]*")
_SKIPS_SITECUSTOMIZE = re.compile(r"-[bBdiOPqsuv]*[ISE][A-Za-z]*")
# What libraries run to learn about the machine or the checkout.
_ONLY_READS = re.compile(
    r"(uname|lscpu|nproc|hostname|getconf|which|sleep)( .*)?|nvidia-smi( (-L|-q|--query).*)?"
    r"|ldconfig -p|file -b .*|git (rev-parse|describe --(always|tags))( .*)?|\S+ --version"
)
_COMPILERS = {"cc", "gcc", "g++", "c++", "clang", "ptxas"}  # Triton runs them


def install() -> None:
    on_import("subprocess", lambda module: around(module.Popen, "__init__")(_start_in_the_layer))
    sys.addaudithook(_check_program)
    if settings().guard == "landlock":
        on_import("subprocess", _record_hidden_errors)


def option_against_the_probe(command: list[str]) -> str | None:
    """One with which Python skips sitecustomize."""
    follows_python = False
    for word in command:
        if follows_python and _SKIPS_SITECUSTOMIZE.fullmatch(word):
            return word
        is_option = word.startswith("-") and word not in ("-m", "-c")
        is_python = _PYTHON.fullmatch(os.path.basename(word)) is not None
        follows_python = is_python or (follows_python and is_option)
    return None


def loads_the_probe(command: list[str]) -> bool:
    """Python, or a script for it, perhaps after `env` with other variables than the probe's."""
    if command and os.path.basename(command[0]) == "env":
        rest = command[1:]
        while rest and re.match(r"(?!PYTHONPATH=)\w+=", rest[0]):
            rest.pop(0)
        return loads_the_probe(rest)
    if not command or not (program := shutil.which(command[0])):
        return False
    if _PYTHON.fullmatch(os.path.basename(program)):
        return option_against_the_probe(command) is None
    if not os.access(program, os.R_OK):
        return False
    with open(program, "rb") as file:
        first = os.fsdecode(file.readline(1024))
    return first.startswith("#!") and loads_the_probe(first[2:].split())


def _start_in_the_layer(original: Function, *args: Any, **kwargs: Any) -> Any:
    if folder := argument(args, kwargs, 10, "cwd", None):
        with real_files():
            args, kwargs = with_argument(args, kwargs, 10, "cwd", layer().to_read(absolute(folder)))
    return original(*args, **kwargs)


def _record_hidden_errors(module: Any) -> None:
    """A complaint that the script discards or captures may be the only sign of a denied write."""
    path = os.path.join(settings().folder, TEMPORARY, HIDDEN_ERRORS)

    @around(module.Popen, "__init__")
    def start(original: Function, *args: Any, **kwargs: Any) -> Any:
        is_joined = argument(args, kwargs, 6, "stderr", None) == module.STDOUT
        position, name = (5, "stdout") if is_joined else (6, "stderr")
        if argument(args, kwargs, position, name, None) != module.DEVNULL:
            return original(*args, **kwargs)
        with open(path, "ab") as file:
            args, kwargs = with_argument(args, kwargs, position, name, file)
            return original(*args, **kwargs)

    @around(module.Popen, "communicate")
    def communicate(original: Function, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        for output in filter(None, outputs):
            said = output if isinstance(output, bytes) else output.encode(errors="replace")
            if DENIED.encode() in said:
                with open(path, "ab") as file:
                    file.write(said + b"\n")
        return outputs


def _check_program(event: str, args: tuple[Any, ...]) -> None:
    if event == "os.system":
        command, variables = ["sh", "-c", os.fsdecode(args[0])], None
    elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
        command, variables = list(map(os.fsdecode, [args[0], *args[1][1:]])), args[-1]
    else:
        return
    name = os.path.basename(command[0])
    if settings().guard == "landlock":
        if name not in _COMPILERS and shutil.which(command[0]) and _may_write(command, variables):
            mark(f"program-{name}")
    elif name in _COMPILERS and "-o" in command[:-1]:
        require_private(command[command.index("-o") + 1])
    elif shutil.which(command[0]) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command[0])
    elif _may_write(command, variables):
        mark(f"refused-{name}")
        raise PermissionError(f"accum-bench audit cannot redirect the writes of {name}")


def _may_write(command: list[str], variables: Mapping[Any, Any] | None) -> bool:
    """To the real files, and not to the layer."""
    if _ONLY_READS.fullmatch(" ".join([os.path.basename(command[0]), *command[1:]])):
        return False
    given = os.environ if variables is None else variables
    return not (loads_the_probe(command) and _has_the_probe(given))


def _has_the_probe(variables: Mapping[Any, Any]) -> bool:
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    site = __file__.rsplit(os.sep, 3)[0]  # the folder that holds the probe
    return FOLDER_VARIABLE in given and site in given.get("PYTHONPATH", "").split(os.pathsep)
