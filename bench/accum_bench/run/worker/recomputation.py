"""Whether a model's repeated blocks may be run a second time in backward, to save memory."""

from contextlib import nullcontext

import torch

from accum_bench.workloads.runtime.base import Work
from accum_impls.bench_api import full_batch, recomputing, same, sketch

_SAME = 1e-5  # some kernels add up in a different order each time


def can_recompute(work: Work, device: torch.device) -> bool:
    """Tried on a few rows. A block that fills a cache, as T5's do, is another the second time."""
    model = work.build_model().to(device)
    mean_loss, sketches = work.mean_loss(work.few_rows(), device, "fp32"), []
    try:
        for manner in (nullcontext(), recomputing(model)):
            with manner, work.checking("fp32"):
                sketches.append(sketch(full_batch(model, mean_loss, "fp32").gradient))
    except Exception:  # if it is not the second run that raised, the oracle will say so
        return False
    return same(sketches[1], sketches[0], _SAME)
