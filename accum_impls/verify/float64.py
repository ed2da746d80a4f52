"""A copy of a model that really computes in float64."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

_widening = ContextVar("widening", default=False)


def float64_copy(model: nn.Module, *, recompute: bool = False) -> nn.Module:
    """`model.double()` is not enough: norms, softmax and losses often cast themselves to fp32.

    With `recompute`, each repeated block drops its activations and computes them again in
    backward. That changes no value, and lets a full batch fit where it otherwise would not.
    """
    twin = copy.deepcopy(model).double()
    twin.zero_grad()
    if recompute:
        for block in _repeated_blocks(twin):
            # Backward runs the block again, outside the model's own forward.
            vars(block)["forward"] = _recomputed(_in_float64(block.forward))
    vars(twin)["forward"] = _in_float64(twin.forward)
    return twin


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """The same saving of memory for a model in its own precision."""
    blocks = [block for block in _repeated_blocks(model) if "forward" not in vars(block)]
    try:
        for block in blocks:
            vars(block)["forward"] = _recomputed(block.forward)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


class _WidenCasts(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        widened = {name: _widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widen, args), **widened)


def _widen(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def _in_float64(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if _widening.get():
            return forward(*args, **kwargs)  # a block inside the model's forward
        default, token = torch.get_default_dtype(), _widening.set(True)
        torch.set_default_dtype(torch.float64)
        try:
            with _WidenCasts():
                return forward(*args, **kwargs)
        finally:
            torch.set_default_dtype(default)
            _widening.reset(token)

    return run


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)

    return run


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(dict.fromkeys(module))
    return [block for child in module.children() for block in _repeated_blocks(child)]
