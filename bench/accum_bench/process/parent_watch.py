"""The child's side of the supervisor. It needs only the standard library."""

import os
import signal
import threading


def exit_with_the_supervisor() -> None:
    """A supervisor that was killed outright cannot end this process, so it keeps watch itself.

    Nothing is sent through its input, so a read returns only when the supervisor's end closes.
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # or a user's input() would wait for ever
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)  # with the processes that this one has forked

    threading.Thread(target=wait, daemon=True).start()
