"""The child's side of the supervisor. It needs only the standard library."""

import os
import runpy
import signal
import sys
import threading


def exit_with_the_supervisor() -> None:
    """A supervisor that was killed outright cannot end this process, so it keeps watch itself."""
    _watch(os.dup(0))
    with open(os.devnull, "rb") as nothing:  # or a user's input() would wait for ever
        os.dup2(nothing.fileno(), 0)


def _watch(pipe: int) -> None:
    """Nothing is sent through it, so a read returns only when the supervisor's end closes."""

    def wait() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)  # with the processes that this one has forked

    threading.Thread(target=wait, daemon=True).start()


if __name__ == "__main__":  # runs another module, such as torchrun, which hands the pipe on
    _watch(0)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
