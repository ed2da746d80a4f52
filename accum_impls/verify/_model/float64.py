"""A copy of a model that really computes in float64."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accum_impls._torch import uncompiled
from accum_impls.verify._model.copies import copy_of
from accum_impls.verify._model.interception import Call, Interception, Rewrite
from accum_impls.verify._model.randomness import without_dropout

_CASTS: dict[Any, torch.dtype] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
}
_NARROW = frozenset(_CASTS.values())
_REDUCTIONS = frozenset([Tensor.sum, torch.sum, Tensor.mean, torch.mean])
_in_forward = ContextVar("in_forward", default=False)


class Widening:
    """Turns each request for a narrower dtype into one for float64.

    Requests made outside `in_the_model()` are a strategy's own. They are noted in `requested`,
    and granted if they are among `granted`.
    """

    def __init__(self, granted: Collection[torch.dtype] = ()) -> None:
        self.requested: set[torch.dtype] = set()
        self.dtypes: set[torch.dtype] = set()  # those that a gradient has flowed through
        self._granted, self._depth = granted, 0

    @contextmanager
    def active(self, *others: Rewrite) -> Iterator[Interception]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with Interception(self._rewrite, *others, around_backward=self.in_the_model) as mode:
                yield mode
            self.dtypes |= mode.dtypes
        finally:
            torch.set_default_dtype(default)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def narrower_than(self, weights: Iterable[Tensor]) -> set[torch.dtype]:
        """The dtypes that a strategy has asked for, and that round more than these weights."""
        finest = max(torch.finfo(each.dtype).eps for each in weights if each.requires_grad)
        return {each for each in self.requested if torch.finfo(each).eps > finest}

    def _rewrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if func is Tensor.view:  # with a dtype it reads the same bits anew
            return func, args, kwargs
        if func in _CASTS and self._widen(_CASTS[func]) is torch.float64:
            return Tensor.double, args, kwargs
        args = tuple(map(self._widen, args))
        kwargs = {name: self._widen(value) for name, value in kwargs.items()}
        if self._depth:
            return _widen_stray_tensors(func, args, kwargs)
        if func in _REDUCTIONS and not self._granted:  # a strategy's own sum of class weights
            return _with_wide_arguments(func, args, kwargs)
        return func, args, kwargs

    def _widen(self, value: Any) -> Any:
        if value is torch.complex64:
            return torch.complex128
        if not isinstance(value, torch.dtype) or value not in _NARROW:
            return value
        if not self._depth:
            self.requested.add(value)
            if value in self._granted:
                return value
        return torch.float64


@contextmanager
def widened(widening: Widening | None = None) -> Iterator[None]:
    """All that runs inside stays in float64, without dropout, in backward too."""
    widening = widening or Widening()
    with uncompiled(), widening.active(without_dropout), widening.in_the_model():
        yield


def counting_in_float64(count: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A sum of fp32 class weights rounds differently for each split, and meets no wider tensor."""

    def wide_count(batch: Any) -> Any:
        with Interception(_with_wide_arguments):
            return count(batch)

    return wide_count


def double(model: nn.Module) -> nn.Module:
    """A copy with float64 weights. It needs a `Widening` to stay in float64."""
    twin: Any = copy_of(model).double()
    for each in (*twin.parameters(), *twin.buffers()):
        if each.is_complex():
            each.data = each.data.to(torch.complex128)
    for parameter in twin.parameters():  # attributes such as main_grad
        for each in vars(parameter).values():
            if type(each) is Tensor and each.is_floating_point():
                each.data = each.data.double()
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


def _widen_stray_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """What a loss closes over is still fp32, such as class weights or a frozen copy of the model.

    Many operations refuse a mix, and the others would round differently for each split.
    """
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    dtypes = {each.dtype for each in tensors}
    if dtypes.isdisjoint(_NARROW):
        return func, args, kwargs
    has_weights = any(isinstance(each, nn.Parameter) for each in tensors)
    if torch.float64 in dtypes or has_weights or func in _REDUCTIONS:
        return _with_wide_arguments(func, args, kwargs)
    return func, args, kwargs


def _with_wide_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    name = getattr(func, "__name__", "")
    writes = "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
    if writes or name == "__get__" or name.startswith(("__i", "__set")):
        return func, args, kwargs

    def widen(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value

    return func, tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()}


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
