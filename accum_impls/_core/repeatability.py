"""Checks that a second forward pass gave what the first did."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from accum_impls._core.autocast import rounding_bound
from accum_impls._core.parallel import Ranks
from accum_impls._loss_graph.nodes import dtypes_below
from accum_impls._torch import Node


@contextmanager
def without_a_graph() -> Iterator[None]:
    """Nor the fast path of torch's transformer layers, which computes otherwise on padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class Repetition:
    """The differences stay on the device until the window's end."""

    def __init__(self) -> None:
        self._differences: list[Tensor] = []
        self._roots: list[Node] = []

    def compare(self, first: list[Tensor], second: list[Tensor]) -> None:
        if [each.shape for each in first] != [each.shape for each in second]:
            raise _not_repeated("has other shapes")
        self._roots = [each.grad_fn for each in second]
        for before, after in zip(first, second, strict=True):
            wide = torch.promote_types(before.dtype, torch.float32)
            before, after = before.detach().to(wide), after.detach().to(wide)
            is_finite = before.isfinite() & after.isfinite()  # a GradScaler deals with the rest
            gap, size = (each.where(is_finite, 0).norm() for each in (after - before, before))
            self._differences.append(torch.where(gap == 0, 0, gap / size).double())

    def require_the_same(self, ranks: Ranks) -> None:
        found = [each.to(ranks.device) for each in self._differences]
        worst = torch.stack(found).max().item() if found else 0
        # Without a graph torch may choose other kernels, which round differently.
        is_off = worst > 0 and worst > rounding_bound(dtypes_below(self._roots), ranks.device)
        if ranks.highest([is_off])[0] if ranks.size > 1 else is_off:
            raise _not_repeated(f"differs by {worst:.2g}" if is_off else "differs on another rank")


def _not_repeated(how: str) -> ValueError:
    return ValueError(
        f"grad_cached encodes each micro-batch twice, and the second encoding {how}, so the "
        "gradient is wrong. It replays the global generators of torch, numpy and `random`, and "
        "the model's buffers. Draw from those and not from a generator of your own, or draw "
        "before the window and put the result in the batch. Leave the batch as it is, and update "
        "other state after the window."
    )
