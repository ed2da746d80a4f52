"""What each optimizer's parameters have been through since its last step."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .position import frames_of_the_script
from .shared import snapshot
from .sketch import buckets_for, fold

_windows: dict[int, Window] = {}
stepped: list[Window] = []  # in the order of their first steps, also once their optimizers are gone


class Window:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.number: int | None = None  # in the order of the optimizers' first steps
        self.is_inner = False  # stepped by another optimizer, which is the one to judge
        self.steps = 0
        self.scheduler_steps = 0
        self.schedulers: list[Any] = []
        self.paces: list[int] = []  # the schedulers' steps before each of the optimizer's
        self.settings: list[dict[str, list[float | None]]] = []  # each step's, for each group
        self.nudges: dict[int, tuple[float, int]] = {}  # a parameter's size of one, and how many
        self.usual_rows = 0
        self.odd_steps: list[int] = []
        self.last_step = 0  # known once it is made
        self._buckets = 0
        self.start()

    def start(self) -> None:
        self.passes: list[dict[str, Any]] = []
        self.clips: list[dict[str, Any]] = []
        self.before_clipping: Tensor | None = None
        self.at_start: dict[str, Any] | None = None  # the weights and the state, before any pass
        self.witness: tuple[Any, Any, int] | None = None  # a parameter, its gradient, the version

    @property
    def buckets(self) -> int:
        self._buckets = self._buckets or buckets_for(len(self._all_parameters()))
        return self._buckets

    def parameters(self) -> dict[int, Any]:
        """By their place in the optimizer, which is the same in both runs."""
        numbered = enumerate(self._all_parameters())
        return {key: each for key, each in numbered if each.requires_grad or each.grad is not None}

    def gradients(self) -> Tensor:
        return self._folded({key: each.grad for key, each in self.parameters().items()})

    def weights(self) -> Tensor:
        return self._folded(self.parameters()).sum(0)

    def is_ready(self) -> bool:
        """A lazy layer has no weights before its first forward pass."""
        return not any(map(torch.nn.parameter.is_lazy, self._all_parameters()))

    def holds_a_gradient(self) -> bool:
        gradients = (each.grad for each in self.parameters().values() if each.grad is not None)
        local = (each.to_local() if hasattr(each, "to_local") else each for each in gradients)
        return any(each._nnz() if each.is_sparse else each.any() for each in local)

    def choose_witness(self) -> None:
        with_gradient = (each for each in self.parameters().values() if each.grad is not None)
        if (first := next(with_gradient, None)) is not None:
            self.witness = (first, id(first.grad), first.grad._version)

    def rewrites(self) -> int | None:
        """How often the gradient was changed in place since the last backward pass, if known."""
        if self.witness is None or id(self.witness[0].grad) != self.witness[1]:
            return None
        return self.witness[0].grad._version - self.witness[2]

    def _all_parameters(self) -> list[Any]:
        optimizer: Any = self.optimizer()
        return [each for group in optimizer.param_groups for each in group["params"]]

    def _folded(self, tensors: dict[int, Any]) -> Tensor:
        rows = torch.zeros(len(tensors), self.buckets + 1, dtype=torch.float64, device="cpu")
        for row, (key, tensor) in enumerate(tensors.items()):
            if tensor is not None:
                rows[row] = fold(tensor, key, self.buckets)
        return rows


def open_window(optimizer: Any) -> None:
    if id(optimizer) not in _windows:
        _windows[id(optimizer)] = Window(optimizer)
        weakref.finalize(optimizer, _windows.pop, id(optimizer), None)


def window_of(optimizer: Any) -> Window | None:
    return _windows.get(id(optimizer))


def windows() -> list[Window]:
    return [each for each in list(_windows.values()) if not each.is_inner]


def state_now() -> dict[str, Any]:
    trained = (each for window in windows() for each in window.parameters().values())
    return snapshot(trained, frames_of_the_script())
