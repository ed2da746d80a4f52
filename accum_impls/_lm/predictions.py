"""How good a pass's predictions are, taken while its logits exist."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from accum_impls._objective import IGNORE_INDEX

_current: ContextVar["Predictions | None"] = ContextVar("predictions", default=None)


class Predictions:
    """Adds up those that `causal_lm` makes inside its block."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: Any) -> None:
        _current.reset(self._token)

    def totals(self) -> list[float]:
        """The targets, their summed entropy, and how many were the likeliest word."""
        return torch.stack(self._parts).sum(0).tolist() if self._parts else [0, 0, 0]


def are_wanted() -> bool:
    return _current.get() is not None


@torch.no_grad()
def note_predictions(logits: Tensor, targets: Tensor) -> None:
    if logits.shape[:-1] != targets.shape:
        return
    targets = targets.to(logits.device)
    is_target = targets != IGNORE_INDEX
    entropy = torch.special.entr(logits.float().softmax(-1)).sum(-1) * is_target
    note_sums(is_target.sum(), entropy.sum(), (logits.argmax(-1) == targets).sum())


def note_sums(targets: Tensor, entropy: Tensor, correct: Tensor) -> None:
    if (predictions := _current.get()) is not None:
        sums = [each.detach().double() for each in (targets, entropy, correct)]
        predictions._parts.append(torch.stack(sums))
