"""Runs each call in a fresh process, so that no framework's patches or heap reach another."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from accum_bench.process import calls
from accum_bench.process.failures import ChildFailure
from accum_bench.process.machine import usable_cores
from accum_bench.process.supervisor import LEAST_SET_UP_S, environment_with
from accum_bench.results.schema import Device

Result = TypeVar("Result")


class Isolation:
    """On a CPU, `modules` are imported once, by a process that forks itself for each call."""

    def __init__(self, device: Device, modules: list[str], timeout: float) -> None:
        self._forks, self._modules, self._timeout = device == "cpu", modules, timeout
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        environment = environment_with(usable_cores()) | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",  # or Trainer takes all
        }
        self._process = calls.Callees(_command, environment, 1)

    def run(self, function: Callable[..., Result], *args: Any) -> Result | ChildFailure:
        work = partial(function, *args)
        try:
            if not self._process.are_running:
                self._process.call(LEAST_SET_UP_S, partial(_import, self._modules))
            if self._forks:
                error, result = self._process.call(self._timeout, partial(_in_a_fork, work))[0]
                return result if error is None else self._process.failure(error)
            return self._process.call(self._timeout, work)[0]
        except calls.CallFailedError as failed:
            return failed.failure
        finally:
            if not self._forks:  # CUDA does not survive a fork
                self.close()

    def close(self) -> None:
        self._process.close()


def _command(folder: Path) -> list[str]:
    return [sys.executable, "-m", calls.__name__, str(folder)]


def _import(modules: list[str]) -> None:
    for name in modules:
        with suppress(ImportError):  # only the call that needs it is to fail
            import_module(name)


def _in_a_fork(work: Callable[[], Any]) -> tuple[str | None, Any]:
    os.ftruncate(sys.stderr.fileno(), 0)  # the log is this call's alone
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_answer, args=(sender, work))
    with receiver:
        process.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            process.join()
            status = process.exitcode or 0
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            return f"the process ended {how}", None
        finally:
            process.kill()
            process.join()


def _send_answer(sender: Connection, work: Callable[[], Any]) -> None:
    sender.send(calls.answer_of(work))
