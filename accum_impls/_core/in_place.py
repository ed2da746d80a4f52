"""Linear layers and embeddings whose backward adds into `.grad` and returns no weight gradient.

Autograd still visits the weight, so DDP's hook fires at the usual moment and reads `.grad`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from accum_impls import _torch
from accum_impls._core.autocast import matmul_dtype
from accum_impls._core.cheap_activations import made_again, source_of
from accum_impls._core.products import add_product_
from accum_impls._torch import Node, has_backward_hooks, is_compiled

# The weights that a running backward pass may write to, by id. Not thread-local, since CUDA runs
# backward on threads of its own. A loss that calls autograd.grad() during forward finds it empty.
_writable: dict[int, Tensor] = {}
# A layer's weight in autocast's dtype. Autocast's own cache must not get a cast without a graph.
_Casts = dict[nn.Module, tuple[Any, Tensor]]


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[list[Tensor]]:
    """Swap the forward of each layer that is safe to fuse, and yield those layers' weights."""
    modules = list(model.modules())
    if any(is_compiled(module) for module in modules):
        modules = []  # a new forward would break the compiled graph
    forwards = {module: forward for module in modules if (forward := _fused_forward(module))}
    casts: _Casts = {}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = partial(forward, module, casts)
        yield [module.get_parameter("weight") for module in forwards]
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


@contextmanager
def adding_in_place(weights: list[Tensor]) -> Iterator[None]:
    _writable.update((id(weight), weight) for weight in weights)
    try:
        yield
    finally:
        for weight in weights:
            _writable.pop(id(weight), None)


def is_writable(weight: Tensor, node: Any) -> bool:
    """Whether the running backward pass would add into this weight's `.grad`, unobserved.

    `node` accumulates the weight's gradient. An autograd.grad() inside backward never runs it.
    """
    if id(weight) not in _writable or torch.is_grad_enabled() or _has_gradient_hooks(weight):
        return False
    try:
        return _torch.will_run(node)
    except RuntimeError:  # autograd.grad() is asking for this very gradient
        return False


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling the module computes F.linear(x, weight, bias) and nothing else."""
    swapped = vars(module).get("forward")
    return type(module).forward is nn.Linear.forward and (
        swapped is None or getattr(swapped, "func", None) is _linear
    )


def _fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    if not isinstance(module, nn.Linear | nn.Embedding):
        return None
    weight = _torch.own_parameters(module).get("weight")
    if (
        "forward" in vars(module)
        or type(weight) is not nn.Parameter
        or not (weight.requires_grad and weight.is_contiguous())
        # Adding token by token into a 16-bit gradient would round more than autograd does.
        or weight.dtype not in (torch.float32, torch.float64)
        # A user's hook expects to see each gradient.
        or _has_gradient_hooks(weight)
        or has_backward_hooks(module)
        or _has_hooks_on_its_node(weight)
    ):
        return None
    if is_plain_linear(module):
        return _linear
    if type(module).forward is nn.Embedding.forward and not (
        module.sparse or module.scale_grad_by_freq or module.max_norm is not None
    ):
        return _embedding
    return None


def _linear(module: nn.Linear, casts: _Casts, input: Tensor) -> Tensor:
    bias: Tensor | None = module.bias
    weight, dtype = module.weight, matmul_dtype(module.weight)
    if not _is_ordinary(input) or (dtype != weight.dtype and input.dtype == torch.float64):
        return F.linear(input, weight, bias)
    cast = source = None
    if dtype == weight.dtype:
        source = source_of(input)
    else:
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
        cast = _cast_of(module, dtype, casts if torch.is_autocast_cache_enabled() else {})
    # Reshaped out here: autograd forbids in-place changes to a view made inside a Function.
    outputs, inputs = weight.shape
    flat = _Linear.apply(input.reshape(-1, inputs), weight, bias, cast, source)
    return flat.view(*input.shape[:-1], outputs)


def _cast_of(module: nn.Linear, dtype: torch.dtype, casts: _Casts) -> Tensor:
    weight = module.weight
    state = id(weight), _torch.version_of(weight), dtype
    if module not in casts or casts[module][0] != state:
        casts[module] = state, weight.detach().to(dtype)
    return casts[module][1]


def _embedding(module: nn.Embedding, _: _Casts, input: Tensor) -> Tensor:
    if not _is_ordinary(input):
        return F.embedding(input, module.weight, module.padding_idx)
    return _Embedding.apply(input, module.weight, module.padding_idx)


def _is_ordinary(input: Tensor) -> bool:
    return (
        input.layout == torch.strided and not input.is_nested and not _torch.is_inside_functorch()
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast: Tensor | None,
        source: Node | None,
    ) -> Tensor:
        ctx.save_for_backward(input if source is None else None, weight, cast)
        ctx.source = source
        ctx.parameter = weight  # checkpointing and offloading hand back a copy of what is saved
        return F.linear(input, weight if cast is None else cast, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, cast = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if input is None:
            input = made_again(ctx.source).reshape(-1, weight.shape[1])
        parameter, grad_weight = ctx.parameter, None
        if needs_weight and _may_add_to(parameter, ctx):
            add_product_(parameter.grad, grad.T, input)
        elif needs_weight and cast is not None and not torch.is_grad_enabled():
            grad_weight = add_product_(torch.empty_like(weight), grad.T, input, keep=False)
        elif needs_weight:
            grad_weight = grad.T @ input
        if cast is not None:  # a gradient penalty needs the graph back to the weight
            weight = weight.to(cast.dtype) if torch.is_grad_enabled() else cast
        return (
            grad @ weight if needs_input else None,
            grad_weight,
            grad.sum(0) if needs_bias else None,
            None,
            None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.parameter, ctx.padding_idx = weight, padding_idx
        return F.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors[0].reshape(-1)
        parameter = ctx.parameter
        rows = grad.reshape(-1, parameter.shape[1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((indices == ctx.padding_idx)[:, None], 0)
        if _may_add_to(parameter, ctx):
            parameter.grad.index_add_(0, indices, rows)
            return None, None, None
        return None, torch.zeros_like(parameter).index_add_(0, indices, rows), None


def _may_add_to(parameter: Tensor, ctx: Any) -> bool:
    gradient = parameter.grad if parameter.is_leaf else None
    is_dense = gradient is not None and not gradient.is_sparse and gradient.dtype == parameter.dtype
    return is_dense and is_writable(parameter, ctx.next_functions[1][0])


def _has_gradient_hooks(weight: Tensor) -> bool:
    return any(_torch.gradient_hooks(weight, after_accumulation=each) for each in (False, True))


def _has_hooks_on_its_node(weight: Tensor) -> bool:
    """torch lists them nowhere, but a new hook's handle leads to the dict that has them all."""
    node = get_gradient_edge(weight).node
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False
