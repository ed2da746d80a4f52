"""Ranks that stay alive under torchrun and run the functions that a test sends them.

Hypothesis draws and shrinks in the test's process only: ranks that shrank alone would hang.
"""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import torch
import torch.distributed as dist

from accum_bench.launch import kill_tree, torchrun_command, torchrun_environment

TIMEOUT_S = 90


class LivingRanks:
    def __init__(self, size, device):
        self.size, self.device = size, device
        self._process = None

    def run(self, function, *args, **kwargs):
        """`function(*args, **kwargs)` on every rank; the results in the order of the ranks."""
        try:
            if self._process is None:
                self._start()
            for connection in self._connections:
                connection.send((function, args, kwargs))
            return self._collect()
        except BaseException:
            self.close()  # a rank may be stuck in a collective
            raise

    def close(self):
        if self._process is not None:
            kill_tree(self._process)
            self._process = None

    def _start(self):
        with tempfile.TemporaryDirectory() as folder:
            address = os.path.join(folder, "socket")
            with Listener(address, "AF_UNIX") as listener:
                listener._listener._socket.settimeout(TIMEOUT_S)
                self._process = subprocess.Popen(
                    torchrun_command(self.size, __name__, address, self.device),
                    cwd=Path(__file__).parents[2],
                    env=torchrun_environment(threads=1),
                )
                connections = [listener.accept() for _ in range(self.size)]
        self._connections = sorted(connections, key=lambda connection: connection.recv())

    def _collect(self):
        results, deadline = {}, time.monotonic() + TIMEOUT_S
        while waiting := [each for each in self._connections if each not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"the ranks gave no answer in {TIMEOUT_S} s"
            for connection in ready:
                error, results[connection] = connection.recv()
                assert error is None, error
        return [results[connection] for connection in self._connections]


def _serve(address, device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL needs a GPU for each rank; gloo lets two ranks share one.
    nccl = device == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl" if nccl else "gloo", timeout=timedelta(seconds=TIMEOUT_S))
    with Client(address, "AF_UNIX") as connection:
        connection.send(dist.get_rank())
        while True:
            function, args, kwargs = connection.recv()
            try:
                connection.send((None, function(*args, **kwargs)))
            except Exception:
                connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
