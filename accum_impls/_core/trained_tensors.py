"""The tensors that a window gives a gradient: the model's, and any that live in the loss."""

from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from accum_impls._containers import values_in
from accum_impls._loss_graph.nodes import nodes_below


class Trained:
    def __init__(self, model: nn.Module) -> None:
        self._own = {id(each): each for each in model.parameters()}
        # Weakly, since an input that asks for a gradient is a leaf too.
        self._others: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self._own.values(), *self._others.values()])

    @property
    def has_outside_parameters(self) -> bool:
        return any(isinstance(each, nn.Parameter) for each in self._others.values())

    def follow(self, outputs: Any) -> Any:
        """Notes the leaves behind the tensors in `outputs`, and returns those."""
        roots = [each.grad_fn for each in values_in(outputs) if isinstance(each, Tensor)]
        for node in nodes_below(roots):
            if hasattr(node, "variable"):
                if id(node.variable) not in self._own:
                    self._others[id(node.variable)] = node.variable
            elif hasattr(node, "run_function"):  # a reentrant checkpoint has its graph only later
                node.run_function = self.following(node.run_function)
        return outputs

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return update_wrapper(partial(self._call, function), function)  # with its attributes

    def has_gradients(self) -> Tensor | None:
        """Whether any is not zero, without waiting for the device. None if there are none."""
        found = [_local(each.grad) for each in self if each.grad is not None]
        flags = [(each.coalesce().values() if each.is_sparse else each).any() for each in found]
        return torch.stack([each.to(flags[0].device) for each in flags]).any() if flags else None

    def earlier_gradients(self) -> dict[Tensor, Tensor]:
        """Copies of those from before the window. The host waits only if there are some."""
        if not self.has_gradients():
            return {}
        return {each: each.grad.clone() for each in self if each.grad is not None}

    def clear_gradients(self) -> None:
        for each in self:
            each.grad = None

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.follow(function(*args, **kwargs))


@torch.no_grad()
def add_back(gradients: dict[Tensor, Tensor]) -> None:
    for parameter, earlier in gradients.items():
        parameter.grad = earlier.clone() if parameter.grad is None else parameter.grad.add_(earlier)


@torch.no_grad()
def scale_(gradients: list[Tensor], factor: Tensor) -> None:
    """On whichever device each lies, and without making the host wait for a GPU's."""
    factors = {factor.device: factor}
    for gradient in gradients:
        local = _local(gradient)
        if local.device not in factors:
            factors[local.device] = factor.to(local.device)
        local.mul_(factors[local.device])


def _local(gradient: Tensor) -> Tensor:
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient
