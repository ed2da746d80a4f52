"""Trained tensors that a loss reaches outside the model, such as a learned temperature.

They cannot be copied with the model, since the loss closes over them. So they are lent other
values for a while.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from accum_impls import _torch
from accum_impls._loss_graph.nodes import nodes_below
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._model.interception import Call, Interception

_PREFIX = "outside the model"


class WithOutside(nn.Module):
    """For reading and clearing the gradients of both."""

    def __init__(self, model: nn.Module, outside: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self._outside = model, named(outside)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        yield from self.model.named_parameters(*args, **kwargs)
        yield from self._outside.items()


def is_outside(name: str) -> bool:
    return name.startswith(_PREFIX)


def named(outside: Sequence[Tensor]) -> dict[str, Tensor]:
    numbered = enumerate(outside, start=1)
    return {
        f"{_PREFIX}, no. {number} of shape {list(each.shape)}": each for number, each in numbered
    }


@contextmanager
def lending(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Inside they have these values and no gradient. Afterwards they have their own again."""
    before = [(each.data, each.grad) for each in tensors]
    try:
        for each, value in zip(tensors, values, strict=True):
            each.grad, each.data = None, value
        yield
    finally:
        for each, (data, gradient) in zip(tensors, before, strict=True):
            each.grad, each.data = None, data
            each.grad = gradient


@contextmanager
def keeping_buffers() -> Iterator[dict[int, Tensor]]:
    """Yields those of all modules that are called inside, and puts their values back."""
    buffers: dict[int, Tensor] = {}
    values: dict[int, Tensor] = {}

    def note(module: nn.Module, args: Any) -> None:
        for each in module.buffers(recurse=False):
            if id(each) not in buffers and each.layout == torch.strided:
                buffers[id(each)], values[id(each)] = each, each.detach().clone()

    try:
        with register_module_forward_pre_hook(note):
            yield buffers
    finally:
        for key, each in buffers.items():
            if not torch.equal(each, values[key]):
                each.data.copy_(values[key])


@contextmanager
def noting_parameters() -> Iterator[dict[int, Tensor]]:
    """Yields those of all modules that are called inside. FSDP keeps its own to itself."""
    parameters: dict[int, Tensor] = {}
    sharded: set[nn.Module] = set()

    def note(module: nn.Module, args: Any) -> None:
        if hasattr(module, "unshard") or _torch.is_fsdp1(module):
            sharded.update(module.modules())
        for each in () if module in sharded else module.parameters(recurse=False):
            if type(each) is nn.Parameter and each.layout == torch.strided and not each.is_meta:
                parameters[id(each)] = each

    with register_module_forward_pre_hook(note):
        yield parameters


def trained_tensors_of(forward: Callable[[], dict[str, Tensor]]) -> list[Tensor]:
    """An input that asks for a gradient is a leaf too, but a new one in each pass."""
    first = _leaves_of(forward)
    if all(isinstance(each, nn.Parameter) for each in first.values()):
        return list(first.values())
    return [each for key, each in _leaves_of(forward).items() if key in first]


def _leaves_of(forward: Callable[[], dict[str, Tensor]]) -> dict[int, Tensor]:
    used: dict[int, Tensor] = {}

    def note(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given = (*args, *kwargs.values())
        used.update({id(e): e for e in given if isinstance(e, nn.Parameter) and e.requires_grad})
        return func, args, kwargs

    with register_module_forward_pre_hook(_refuse_a_wrapper), Interception(note):
        sums = forward()
    nodes = list(nodes_below(each.grad_fn for each in sums.values()))
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    leaves += [each for each in sums.values() if each.is_leaf and each.requires_grad]
    # A reentrant checkpoint has its graph only later.
    is_hidden = any(hasattr(node, "run_function") for node in nodes)
    return {id(each): each for each in leaves} | (used if is_hidden else {})


def _refuse_a_wrapper(module: nn.Module, args: Any) -> None:
    is_wrapped = isinstance(module, DistributedDataParallel) or hasattr(module, "unshard")
    if is_wrapped and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
        raise UnusableError(
            "The loss trains a second module that is wrapped in DDP or FSDP, and cannot be copied. "
            "Put the plain module into the model, for example with nn.ModuleDict."
        )
