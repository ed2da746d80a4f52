"""Runs a trial in a fresh process, so that no framework's patches or heap reach another."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from accum_bench.process.machine import usable_cores
from accum_bench.results.schema import Device
from accum_bench.run.launch import OUT_OF_MEMORY, Breakdown, exit_with
from accum_impls.verify._errors import quote

Result = TypeVar("Result")


class Isolation:
    def __init__(self, folder: Path, device: Device, modules: list[str], timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        # Importing the frameworks takes longer than most trials, but CUDA does not survive a fork.
        self._context: Any = multiprocessing.get_context(
            "forkserver" if device == "cpu" else "spawn"
        )
        self._context.set_forkserver_preload(modules)
        threads = str(usable_cores())
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ.update(
            OMP_NUM_THREADS=threads,
            MKL_NUM_THREADS=threads,
            HF_HUB_OFFLINE="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            CUDA_VISIBLE_DEVICES=first_gpu * (device == "cuda"),  # Trainer would take them all
        )

    def run(self, function: Callable[..., Result], *args: Any) -> Result | Breakdown:
        log = self._folder / "log"
        log.write_bytes(b"")
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(
            target=_serve, args=(sender, os.getpid(), log, function, args)
        )
        self._start(process)
        sender.close()
        try:
            if not receiver.poll(self._timeout):
                return Breakdown("timeout", f"no answer within {self._timeout:g} s", _text(log))
            answer = receiver.recv()
        except EOFError:
            process.join()
            answer = f"the process ended with status {process.exitcode}"
        finally:
            process.kill()
            process.join()
            receiver.close()
        if isinstance(answer, str):
            return Breakdown("oom" if OUT_OF_MEMORY.search(answer) else "crash", answer, _text(log))
        return answer

    def _start(self, process: Any) -> None:
        """Away from the user's files, which could shadow a module."""
        users_folder = os.getcwd()
        os.chdir(self._folder)
        try:
            process.start()
        finally:
            os.chdir(users_folder)


def _serve(
    sender: Connection, parent: int, log: Path, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    exit_with(parent)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        sender.send(function(*args))
    except Exception as error:
        traceback.print_exc()
        sender.send(quote(error))


def _text(log: Path) -> str:
    return log.read_text(errors="replace")
