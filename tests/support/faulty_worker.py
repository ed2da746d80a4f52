"""The benchmark's worker, with three strategies that break on the last rank."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from accum_bench.run.worker.__main__ import main
from accum_bench.run.worker.strategies import STRATEGIES


def _break(name, how):
    strategy = STRATEGIES[name]

    def broken(model, *args, **kwargs):
        is_measured = next(model.parameters()).dtype == torch.float32
        if is_measured and dist.get_rank() == dist.get_world_size() - 1:
            how()
        return strategy(model, *args, **kwargs)

    STRATEGIES[name] = broken


if __name__ == "__main__":
    _break("naive", lambda: torch.empty(2**58, dtype=torch.uint8))
    _break("no_sync", lambda: os.kill(os.getpid(), signal.SIGSEGV))
    _break("loss_scaled", lambda: time.sleep(3600))
    main(Path(sys.argv[1]))
