"""Arithmetic on a loss's named sums and counts. Nothing here waits for the device."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Terms = dict[str, Tensor]


class _NoName(str):
    """Equal to "loss", but tells a lone value from a mapping with that key."""


ONLY_TERM = _NoName("loss")


def as_terms(values: Any, device: torch.device) -> Terms:
    """Name a lone value, and make each value a float64 scalar so that counts stay exact."""
    named = values if isinstance(values, Mapping) else {ONLY_TERM: values}
    return {name: _as_scalar(name, value, device) for name, value in named.items()}


def add_terms(many: Iterable[Terms]) -> Terms:
    total: Terms = {}
    for terms in many:
        for name, value in terms.items():
            total[name] = total[name] + value.detach() if name in total else value.detach()
    return total


def mean_loss(sums: Terms, counts: Terms) -> Tensor:
    """The sum over terms of sum ÷ count. A term whose count is zero adds nothing."""
    if not sums or not sums.keys() <= counts.keys():
        raise ValueError(
            f"The objective's loss has the terms {sorted(sums)}, but its count has "
            f"{sorted(counts)}. Return one value from both, or a count for each term."
        )
    # Not clamp(min=1): with class weights a count can lie between 0 and 1.
    first, *others = (
        total * torch.where(counts[name] == 0, 0.0, counts[name].reciprocal())
        for name, total in sums.items()
    )
    return sum(others, first)


def _as_scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if value is None:
        raise TypeError(f"The objective returned None for {name!r}; is a `return` missing?")
    if not isinstance(value, Tensor):
        # torch.tensor() would copy from the host and wait; a fill does not.
        return torch.full((), float(value), dtype=torch.float64, device=device)
    if value.numel() != 1:
        raise ValueError(
            f"The objective returned a tensor of shape {tuple(value.shape)} for {name!r}. "
            "Both loss and count must be summed to one number."
        )
    # A non-blocking copy is safe only towards the device.
    return value.reshape(()).to(device, torch.float64, non_blocking=device.type != "cpu")
