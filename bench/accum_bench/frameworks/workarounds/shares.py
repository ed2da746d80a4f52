"""What the work-arounds that split a window themselves have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from accum_bench.frameworks.harness import Run


def in_windows(run: Run) -> Run:
    return replace(run, micro_batch=run.micro_batch * run.k, k=1)


# copy:
Batch = dict[str, Tensor]
Count = Callable[[Batch], Tensor]


def shares(window: Batch, rows: int, count: Count) -> Iterator[tuple[Batch, Tensor, bool]]:
    """Each micro-batch, the weight of its mean loss, and whether it is the last.

    The window is on the model's device. count(batch) is what that mean divides by: for a causal
    language model (batch["labels"][:, 1:] != -100).sum(), and for most others without the slice.
    """
    total, ranks = count(window), dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        dist.all_reduce(total)
    size = len(next(iter(window.values())))
    for start in range(0, size, rows):
        piece = {name: values[start : start + rows] for name, values in window.items()}
        yield piece, ranks * count(piece) / total.clamp(min=1), start + rows >= size


# end
