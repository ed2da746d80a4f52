"""Logits that are computed only if the model does more with them than take a cross-entropy.

Shifting, reshaping and widening them only moves the numbers of their positions. A plain
cross-entropy then runs as the chunked head. Anything else gets the real logits, so whatever the
model does, its result stays the same.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from accum_impls import _torch
from accum_impls._core.autocast import matmul_dtype, without_autocast
from accum_impls._lm.chunked_head import chunked_cross_entropy
from accum_impls._lm.labels import on_host
from accum_impls._torch import tree_map_only

_QUESTIONS = {"__len__", "dim", "is_floating_point", "numel", "size"}
_PROPERTIES = {"device", "dtype", "is_cpu", "is_cuda", "ndim", "requires_grad", "shape"}
_CASTS = {"contiguous", "double", "float", "to"}
_RESHAPES = {"flatten", "reshape", "view"}
_TRANSPOSES = {"permute", "transpose"}
_KEEP = (Tensor.detach, lambda tensor: tensor)


class HeadCall:
    """One call of the head, and all logits that stem from it."""

    def __init__(self, head: nn.Linear, hidden: Tensor) -> None:
        self.hidden, self.weight, self.bias = hidden, head.weight, head.bias
        self.dtype, self.graph_settings = matmul_dtype(head.weight), _graph_settings()
        self.offspring: list[weakref.ref[DeferredLogits]] = []
        self.computed_for: str | None = None
        self.operands: list[Any] = []
        self.entropies: list[Tensor] = []  # the sums that the chunked head has given

    def project(self) -> Tensor:
        # Views, so that a gradient can be asked for these alone, also where the weight is tied.
        given = self.hidden, self.weight, self.bias
        self.operands += [None if each is None else each.view_as(each) for each in given]
        return F.linear(*(None if each is None else each.to(self.dtype) for each in self.operands))  # type: ignore[arg-type]

    def compute(self, reason: str) -> None:
        """All at once and in order, so that a later change in place reaches only the views."""
        living = [logits for each in self.offspring if (logits := each()) is not None]
        if self.computed_for is not None or not living:
            return
        self.computed_for = reason
        has_graph, hooks = self.graph_settings
        with (
            torch.set_grad_enabled(has_graph),
            without_autocast(self.hidden.device),
            # A checkpoint that has begun since will not compute these again.
            nullcontext()
            if hooks == _graph_settings()[1]
            else saved_tensors_hooks(*hooks or _KEEP),
        ):
            for logits in living:
                logits.computed.append(logits.recipe())


class DeferredLogits(Tensor):
    call: HeadCall
    positions: Tensor  # on the host: which of the head's inputs each vector of logits belongs to
    is_transposed: bool  # (rows, words, positions), as cross_entropy takes them
    recipe: Callable[[], Tensor]
    computed: list[Tensor]  # empty, or the real logits

    @staticmethod
    def of(
        call: HeadCall,
        positions: Tensor,
        dtype: torch.dtype,
        recipe: Callable[[], Tensor],
        is_transposed: bool = False,
    ) -> "DeferredLogits":
        shape = [*positions.shape]
        shape.insert(1 if is_transposed else len(shape), len(call.weight))
        blank = _Blank.apply(call.hidden, call.weight, call.bias, shape, dtype)
        logits = blank.as_subclass(DeferredLogits)
        logits.call, logits.positions, logits.is_transposed = call, positions, is_transposed
        logits.recipe, logits.computed = recipe, []
        if (node := blank.grad_fn) is not None:
            node.operands, node.computed = call.operands, logits.computed
        call.offspring.append(weakref.ref(logits))
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        own = args[0] if args else kwargs.get("input")
        if isinstance(own, cls) and own.call.computed_for is None:
            with _torch.without_subclass_functions():
                if name in _QUESTIONS or name in _PROPERTIES:
                    return func(*args, **kwargs)
                # These differ inside a checkpoint or an autograd.Function, which need real ones.
                if _graph_settings() == own.call.graph_settings:
                    result = own._without_values(func, name, args, kwargs)
                    if result is not None:
                        return result

        def real(logits: DeferredLogits) -> Tensor:
            logits.call.compute(name)
            return logits.computed[0]

        args, kwargs = tree_map_only(cls, real, (args, kwargs))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        if func is F.cross_entropy:
            rest = {key: value for key, value in kwargs.items() if key != "input"}
            return self._cross_entropy(*args[1:], **rest)
        if not args:
            return None
        positions, dtype, is_transposed = self.positions, self.dtype, self.is_transposed
        if name in _CASTS:
            empty = self.call.hidden.new_empty(0, dtype=dtype)
            cast = func(empty, *args[1:], **kwargs)
            if cast is empty and name != "contiguous":  # which copies, unless it is empty
                return self
            if cast.device != self.device or cast.dtype not in (
                dtype,
                torch.float32,
                torch.float64,
            ):
                return None
            dtype = cast.dtype
        elif is_transposed:
            return None
        elif name in _RESHAPES:
            shaped = func(torch.empty(self.shape, dtype=dtype, device="meta"), *args[1:], **kwargs)
            if shaped.shape[-1] != self.shape[-1] or shaped.dtype != dtype:
                return None
            positions = positions.reshape(shaped.shape[:-1])
        elif name in _TRANSPOSES and self.ndim == 3:
            is_transposed = func(torch.empty(0, 1, 2), *args[1:], **kwargs).shape == (0, 2, 1)
            if not is_transposed:
                return None
        elif name == "__getitem__" and (index := _index_of_positions(args[1], self.ndim)):
            positions = positions[index]
        else:
            return None

        def recipe() -> Tensor:
            return func(self.computed[0], *args[1:], **kwargs)

        return DeferredLogits.of(self.call, positions, dtype, recipe, is_transposed)

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        is_plain = weight is None and size_average is None and reduce is None
        if not is_plain or label_smoothing or reduction not in ("mean", "sum"):
            return None
        has_words_second = self.is_transposed or self.ndim == 2
        if not has_words_second or target.shape != self.positions.shape:
            return None
        if target.dtype != torch.int64:
            return None
        targets, call = on_host(target).flatten(), self.call
        chosen = (targets != ignore_index).nonzero().squeeze(1)
        positions, targets = (
            each[chosen].to(self.device, non_blocking=not self.is_cpu)
            for each in (self.positions.flatten(), targets)
        )
        hidden = call.hidden.reshape(-1, call.hidden.shape[-1]).index_select(0, positions)
        total = chunked_cross_entropy(hidden, call.weight, call.bias, targets, call.dtype)
        call.entropies.append(total.detach())
        if reduction == "sum":
            return total
        if total.grad_fn is not None:
            vars(total.grad_fn)["is_mean"] = True
        return total / max(len(chosen), 1)


class _Blank(torch.autograd.Function):
    """Takes no memory. A gradient reaches it only through an autograd.Function of the model's."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shape: list[int],
        dtype: torch.dtype,
    ) -> Tensor:
        return hidden.new_full((), torch.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.computed:
            raise ValueError(
                "The model hands its logits to native code, which cannot ask for them to be "
                "computed. Use causal_lm() without chunked_head."
            )
        needs = ctx.needs_input_grad[:3]
        wanted = [each for each, is_needed in zip(ctx.operands, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(ctx.computed[0], wanted, grad, retain_graph=True))
        return *(next(found) if is_needed else None for is_needed in needs), None, None


@contextmanager
def deferring(head: nn.Linear) -> Iterator[list[HeadCall]]:
    calls: list[HeadCall] = []
    swapped, at_the_start = vars(head).get("forward"), _graph_settings()

    def forward(input: Tensor) -> Tensor:
        # Inside a checkpoint, backward would run the ordinary head and expect the same graph.
        is_checkpointed = _graph_settings() != at_the_start
        if is_checkpointed or type(input) is not Tensor or input.ndim < 2 or input.is_nested:
            return swapped(input) if swapped else F.linear(input, head.weight, head.bias)
        calls.append(call := HeadCall(head, input))
        positions = torch.arange(input.shape[:-1].numel(), device="cpu").view(input.shape[:-1])
        return DeferredLogits.of(call, positions, call.dtype, call.project)

    vars(head)["forward"] = forward
    try:
        yield calls
    finally:
        del vars(head)["forward"]
        if swapped is not None:
            vars(head)["forward"] = swapped


def _graph_settings() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), _torch.saved_tensors_hooks()


def _index_of_positions(index: Any, ndim: int) -> tuple[Any, ...] | None:
    """The same index without the words' dimension, or None if it picks among the words."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or isinstance(each, int | slice | Tensor) for each in parts):
        return None
    used = sum(
        each.ndim if isinstance(each, Tensor) and each.dtype == torch.bool else each is not ...
        for each in parts
    )
    if used == ndim or any(each is ... for each in parts[:-1]):
        if not isinstance(parts[-1], slice) or parts[-1] != slice(None):
            return None
        parts = parts[:-1]
    return tuple(each.cpu() if isinstance(each, Tensor) else each for each in parts)
