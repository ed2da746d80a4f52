"""The probe's entry point, in every Python process of the audited command."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
import traceback
from functools import partial
from typing import Any

from .files import downloads, moves, native_files, programs, redirection, uploads
from .patches import Function, around, on_import
from .randomness import host_draws
from .settings import FOLDER_VARIABLE, mark, settings

_FRAMEWORKS = (
    ("transformers.trainer", "Trainer", "train", "trainer"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "fit", "lightning"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "fit", "lightning"),
    ("accelerate.accelerator", "Accelerator", "backward", "accelerate"),
)


def start() -> None:
    try:
        mark("loaded")
        _watch_the_auditor()
        os.register_at_fork(after_in_child=_watch_the_auditor)
        _guard_files()
        uploads.install()
        downloads.install()
        if not settings().is_one_run:
            host_draws.install()
        on_import("torch", _observe_torch if settings().is_one_run else _enter_torch)
        on_import("transformers.training_args", _keep_to_one_gpu)
        for module, name, method, framework in _FRAMEWORKS:
            on_import(module, partial(_note_use, name, method, framework))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # Python would go on, and run the script with no guard


def _note_use(name: str, method: str, framework: str, module: Any) -> None:
    @around(getattr(module, name), method)
    def call(original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(owner, "gradient_accumulation_steps", None) != 1:  # or it does not divide
            mark(f"saw-{framework}")
        return original(owner, *args, **kwargs)


def _guard_files() -> None:
    if settings().guard == "overlay":
        moves.install()
    else:
        redirection.install()
        native_files.install()
        programs.install()


def _keep_to_one_gpu(module: Any) -> None:
    """One process of Trainer would give each visible GPU a micro-batch, with DataParallel."""
    visible = module.TrainingArguments.n_gpu.fget

    def n_gpu(arguments: Any) -> int:
        if visible(arguments) > 1:
            mark("off-data_parallel")
            arguments._n_gpu = 1  # as Trainer does for a model that spans the GPUs
        return int(visible(arguments))

    module.TrainingArguments.n_gpu = property(n_gpu)


def _observe_torch(_: Any) -> None:
    from . import one_run

    one_run.install()
    mark("torch")


def _enter_torch(_: Any) -> None:
    from . import epochs, forwards, losses, passes, precision, steps, switches
    from .randomness import draws, loaders

    for part in (precision, switches, draws, loaders, epochs, forwards, losses, passes, steps):
        part.install()
    mark("torch")


def _watch_the_auditor() -> None:
    """An auditor that was killed outright cannot stop the script."""

    def watch() -> None:
        while _is_alive(settings().auditor_pid):
            time.sleep(0.5)
        _kill_the_run()

    threading.Thread(target=watch, name="accum-bench", daemon=True).start()


def _kill_the_run() -> None:
    """Its processes all have this variable, also those that are not Python."""
    own = os.fsencode(f"{FOLDER_VARIABLE}={settings().folder}")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if own in file.read().split(b"\0") and int(pid) != os.getpid():
                os.kill(int(pid), signal.SIGKILL)
    os._exit(1)


def _is_alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except (FileNotFoundError, ProcessLookupError, IndexError):
        return not os.path.isdir("/proc/self")
