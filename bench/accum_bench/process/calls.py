"""Child processes that stay alive and call the functions that they are sent."""

import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from accum_bench.process.failures import ChildFailure
from accum_bench.process.parent_watch import exit_with_the_supervisor
from accum_bench.process.supervisor import LEAST_SET_UP_S, Child, Ending

Result = TypeVar("Result")

_SOCKET = "socket"
_WAIT_S = 0.25
_LOG_LINES = 40


class CallFailedError(Exception):
    """A process died, raised or gave no answer. `log` is the end of what was printed."""

    def __init__(self, message: str, failure: ChildFailure) -> None:
        super().__init__(message)
        self.failure = failure
        self.log = "\n".join(line[:300] for line in failure.log.splitlines()[-_LOG_LINES:])
        self.__notes__ = [self.log]  # so that a traceback shows it


class Callees:
    """`command(folder)` starts `count` processes that run this module with that folder.

    They start at the first call, and afresh after a failure.
    """

    def __init__(
        self, command: Callable[[Path], Sequence[str]], environment: Mapping[str, str], count: int
    ) -> None:
        self._command, self._environment, self._count = command, environment, count
        self._connections: list[Connection] = []
        self._resources = ExitStack()

    @property
    def are_running(self) -> bool:
        return bool(self._connections)

    def call(self, seconds: float, function: Callable[[], Result]) -> list[Result]:
        """The result from each process, in the order of their ranks."""
        try:
            if not self.are_running:
                self._start()
            return self._ask(seconds, function)
        except BaseException:
            self.close()  # a rank may be stuck in a collective
            raise

    def failure(self, error: str) -> ChildFailure:
        """For an error that a call has returned, with the processes still running."""
        return self._child.failure(None, [error])

    def close(self) -> None:
        self._resources.close()
        self._connections = []

    def _start(self) -> None:
        keep = self._resources.enter_context
        folder = Path(keep(tempfile.TemporaryDirectory(prefix="accum-bench-")))
        listener = keep(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / _SOCKET))
        listener.listen()
        self._child = Child(self._command(folder), self._environment, folder / "log")
        self._resources.callback(self._child.close)
        self._child.allow(LEAST_SET_UP_S)
        for _ in range(self._count):
            if ending := self._child.wait_until(lambda: wait([listener], _WAIT_S), every=0):
                raise self._error("torchrun did not start the ranks.", ending)
            self._connections.append(keep(Connection(listener.accept()[0].detach())))
        self._connections.sort(key=lambda connection: connection.recv())
        for connection in self._connections:
            connection.send([os.path.abspath(each) for each in sys.path])

    def _ask(self, seconds: float, function: Callable[[], Result]) -> list[Result]:
        results: dict[Any, Result] = {}

        def have_all_answered() -> bool:
            waiting = [each for each in self._connections if each not in results]
            for connection in wait(waiting, _WAIT_S):
                assert isinstance(connection, Connection)
                error, results[connection] = connection.recv()
                if error is not None:
                    raise self._error(f"A rank raised {error}", None, error)
            return len(results) == self._count

        self._child.allow(seconds)
        try:
            for connection in self._connections:
                connection.send(function)
            ending = self._child.wait_until(have_all_answered, every=0)
        except (EOFError, ConnectionError):
            ending = "exited"
        if ending == "timeout":
            raise self._error(f"The ranks gave no answer within {seconds:g} s.", ending)
        if ending:
            raise self._error("A rank died.", ending)
        return [results[connection] for connection in self._connections]

    def _error(self, message: str, ending: Ending | None, *errors: str) -> CallFailedError:
        return CallFailedError(message, self._child.failure(ending, errors))


def answer_of(function: Callable[[], Any]) -> tuple[str | None, Any]:
    """Its error in one line, or else None and its result."""
    from accum_impls.bench_api import quote

    try:
        return None, function()
    except Exception as error:
        traceback.print_exc()
        return quote(error), None


def _serve(folder: Path) -> None:
    import torch  # noqa: F401  # before any call's clock starts

    exit_with_the_supervisor()
    with Client(str(folder / _SOCKET), "AF_UNIX") as connection:
        connection.send(int(os.environ.get("RANK", "0")))
        sys.path[:] = connection.recv()
        while True:
            connection.send(answer_of(connection.recv()))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
