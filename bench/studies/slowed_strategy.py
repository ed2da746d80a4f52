"""The strategy in which false_alarms plants its slowdown."""

import os
import time
from typing import Any

from accum_impls import token_normalized


def planted(model: Any, micro_batches: Any, objective: Any) -> None:
    start = time.perf_counter()
    token_normalized(model, micro_batches, objective)
    end = start + (time.perf_counter() - start) * (1 + float(os.environ["SLOWDOWN"]))
    while time.perf_counter() < end:
        pass
