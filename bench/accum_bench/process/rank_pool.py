"""Ranks that stay alive under torchrun and run the functions that they are sent.

Hypothesis draws and shrinks in the sender's process only: ranks that shrank alone would hang.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from accum_bench.run.launch import exit_with, kill_tree, torchrun_command, torchrun_environment

Result = TypeVar("Result")

SET_UP_S = 180
_LOG_LINES = 40


class RanksFailedError(Exception):
    """A rank died or raised. `log` is the end of `output`, which is what the ranks printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output
        self.log = "\n".join(line[:300] for line in output.splitlines()[-_LOG_LINES:])
        self.__notes__ = [self.log]  # so that a traceback shows it


class RanksTimedOutError(RanksFailedError):
    pass


class LivingRanks:
    """Collectives get half of `timeout`, so that a rank that waits in vain can still say so."""

    def __init__(self, size: int, device: str, timeout: float) -> None:
        self._size, self._device, self._timeout = size, device, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._connections: list[Connection] = []

    def run(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> list[Result]:
        """`function(*args, **kwargs)` on every rank; the results in the order of the ranks."""
        return self.run_within(self._timeout, function, *args, **kwargs)

    def run_within(
        self, seconds: float, function: Callable[..., Result], *args: Any, **kwargs: Any
    ) -> list[Result]:
        try:
            if self._process is None:
                self._start()
            return self._ask(seconds, (function, args, kwargs))
        except BaseException:
            self.close()  # a rank may be stuck in a collective
            raise

    def close(self) -> None:
        if self._process is not None:
            kill_tree(self._process)
            for connection in self._connections:
                connection.close()
            self._folder.cleanup()
            self._process, self._connections = None, []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="accum-bench-")
        folder = self._folder.name
        address = os.path.join(folder, "socket")
        with socket.socket(socket.AF_UNIX) as listener, open(Path(folder, "log"), "wb") as log:
            listener.bind(address)
            listener.listen()
            self._process = subprocess.Popen(
                torchrun_command(self._size, __name__, address, str(os.getpid())),
                cwd=folder,  # away from the user's files, which could shadow a module
                env=torchrun_environment(threads=1) | {"TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches this process alone, which cleans up
            )
            deadline = time.monotonic() + SET_UP_S
            while len(self._connections) < self._size:
                if wait([listener], 0.2):
                    self._connections.append(Connection(listener.accept()[0].detach()))
                elif self._process.poll() is not None or time.monotonic() > deadline:
                    raise RanksFailedError("torchrun did not start the ranks.", self._log())
        self._connections.sort(key=lambda connection: connection.recv())
        self._ask(SET_UP_S, (_join, (self._device, self._timeout / 2, os.getcwd(), sys.path), {}))

    def _ask(self, seconds: float, request: Any) -> list[Any]:
        results: dict[Any, Any] = {}
        deadline = time.monotonic() + seconds
        try:
            for connection in self._connections:
                connection.send(request)
            while waiting := [each for each in self._connections if each not in results]:
                if not wait(waiting, deadline - time.monotonic()):
                    message = f"The ranks gave no answer within {seconds:g} s."
                    raise RanksTimedOutError(message, self._log())
                for connection in filter(Connection.poll, waiting):
                    error, results[connection] = connection.recv()
                    if error is not None:
                        raise RanksFailedError(f"A rank raised {error.splitlines()[-1]}", error)
        except (EOFError, ConnectionError):
            raise RanksFailedError("A rank died.", self._log()) from None
        return [results[connection] for connection in self._connections]

    def _log(self) -> str:
        return Path(self._folder.name, "log").read_text(errors="replace")


def _join(device: str, timeout: float, folder: str, search_path: list[str]) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL needs a GPU for each rank; gloo lets two ranks share one.
    nccl = device == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if nccl:
        _start_nccl(timeout)
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    os.chdir(folder)
    sys.path[:] = search_path


def _start_nccl(timeout: float) -> None:
    """It connects on first use of each collective, which can take longer than a case may."""
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group("nccl", timeout=timedelta(seconds=SET_UP_S), device_id=device)
    own, whole = (torch.ones(size, device=device) for size in (1, dist.get_world_size()))
    dist.broadcast(own, 0)
    dist.all_reduce(own)
    dist.all_gather(list(whole.split(1)), own)
    dist.reduce_scatter(own, list(whole.split(1)))
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))


def _serve(address: str, sender_pid: str) -> None:
    import torch  # noqa: F401  # before the ranks' clocks start

    exit_with(int(sender_pid))
    with Client(address, "AF_UNIX") as connection:
        connection.send(int(os.environ["RANK"]))
        while True:
            function, args, kwargs = connection.recv()
            try:
                connection.send((None, function(*args, **kwargs)))
            except Exception:
                connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
