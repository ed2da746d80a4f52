"""A copy of a model that really computes in float64."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accum_impls.verify.copying import copy_of
from accum_impls.verify.intercepting import Call, Intercepting, Rewrite

_CASTS: dict[Any, torch.dtype] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
}
_NARROW = frozenset(_CASTS.values())
_in_forward = ContextVar("in_forward", default=False)


class Widening:
    """Turns each request for a narrower dtype into one for float64.

    Requests made outside `in_the_model()` are a strategy's own. They are noted in `requested`,
    and granted if they are among `granted`.
    """

    def __init__(self, granted: Collection[torch.dtype] = ()) -> None:
        self.requested: set[torch.dtype] = set()
        self._granted, self._depth = granted, 0

    @contextmanager
    def active(self, *others: Rewrite) -> Iterator[Intercepting]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with Intercepting(self._rewrite, *others, around_backward=self.in_the_model) as mode:
                yield mode
        finally:
            torch.set_default_dtype(default)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if func is Tensor.view:  # with a dtype it reads the same bits anew
            return func, args, kwargs
        if func in _CASTS and self._widen(_CASTS[func]) is torch.float64:
            return Tensor.double, args, kwargs
        args = tuple(map(self._widen, args))
        kwargs = {name: self._widen(value) for name, value in kwargs.items()}
        if self._depth:
            return func, *_widen_stray_tensors(func, args, kwargs)
        return func, args, kwargs

    def _widen(self, value: Any) -> Any:
        if not isinstance(value, torch.dtype) or value not in _NARROW:
            return value
        if not self._depth:
            self.requested.add(value)
            if value in self._granted:
                return value
        return torch.float64


def double(model: nn.Module) -> nn.Module:
    """A copy with float64 weights. It needs a `Widening` to stay in float64."""
    twin: Any = copy_of(model).double()
    if hasattr(twin, "set_experts_implementation"):
        twin.set_experts_implementation("eager")  # transformers' grouped kernel has no float64
    return twin


def float64_copy(model: nn.Module, *, recompute: bool = False) -> nn.Module:
    """`model.double()` is not enough: norms, softmax and losses often cast themselves to fp32.

    With `recompute`, each repeated block drops its activations and computes them again in
    backward. That changes no value, and lets a full batch fit where it otherwise would not.
    """
    twin = double(model)
    if recompute:
        for block in repeated_blocks(twin):
            # Backward runs the block again, outside the model's own forward.
            vars(block)["forward"] = _recomputed(_in_float64(block.forward))
    vars(twin)["forward"] = _in_float64(twin.forward)
    return twin


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """The same saving of memory for a model in its own precision."""
    blocks = [block for block in repeated_blocks(model) if "forward" not in vars(block)]
    try:
        for block in blocks:
            vars(block)["forward"] = _recomputed(block.forward)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


def _widen_stray_tensors(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Class weights that a loss closes over are still fp32, and many operations refuse a mix."""
    dtypes = {each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    name = getattr(func, "__name__", "")
    writes = "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
    if torch.float64 not in dtypes or dtypes.isdisjoint(_NARROW) or writes:
        return args, kwargs
    if name.startswith(("__i", "__set")):
        return args, kwargs

    def widen(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value

    return tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()}


def _in_float64(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if _in_forward.get():
            return forward(*args, **kwargs)  # a block inside the model's forward
        token, widening = _in_forward.set(True), Widening()
        try:
            with widening.active(), widening.in_the_model():
                return forward(*args, **kwargs)
        finally:
            _in_forward.reset(token)

    return run


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)

    return run


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        blocks = dict.fromkeys(module)
        return [each for each in blocks if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
    return [block for child in module.children() for block in repeated_blocks(child)]
