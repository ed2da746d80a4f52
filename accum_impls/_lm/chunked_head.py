"""A linear head and its cross-entropy in one step, with one chunk of logits alive at a time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accum_impls import _torch
from accum_impls._core.autocast import without_autocast
from accum_impls._core.buffer_pool import BufferPool, current_pool
from accum_impls._core.in_place import is_writable
from accum_impls._core.products import add_product_
from accum_impls._lm.predictions import are_wanted, note_predictions

# Enough positions to keep a matrix product efficient, which takes more on a GPU.
_CHUNK_ON_CPU = 256
_CHUNK_ON_GPU = 1024
# A CPU makes the logits about a quarter faster in tiles whose weights stay in its cache.
_TILE_ON_CPU = 512
# Products are slower when the logits' rows are not aligned, as with GPT-2's 50,257 words.
_ALIGNMENT = 64


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T + bias` against `targets`, none ignored."""
    with without_autocast(hidden.device):
        return _ChunkedHead.apply(hidden, weight, bias, targets, dtype, torch.is_grad_enabled())


class _Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class _ChunkedHead(torch.autograd.Function):
    """Takes the gradients during forward, while a chunk's logits exist, and scales them later.

    fp16 is the exception: it underflows without the GradScaler's factor, which arrives only in
    backward, so there the logits are computed a second time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.parameter, ctx.dtype, ctx.pool = weight, dtype, current_pool()
        ctx.recompute = dtype == torch.float16
        needs = ctx.needs_input_grad[:3] if grad_enabled and not ctx.recompute else (False,) * 3
        loss, gradients = _run_chunks(hidden, weight, bias, targets, dtype, needs, current_pool())
        ctx.save_for_backward(hidden, weight, bias, targets, *gradients)
        # For the reader of a loss's terms, which knows torch's cross-entropy by these.
        ctx.summed_targets = len(targets)
        _torch.set_saved(ctx, "reduction", 2)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, grad_hidden, grad_weight, grad_bias = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            gradients = _with_a_graph((hidden, weight, bias), targets, ctx.dtype, needs, grad)
            return *gradients, None, None, None
        if ctx.recompute:
            with without_autocast(grad.device):
                _, gradients = _run_chunks(
                    hidden, weight, bias, targets, ctx.dtype, needs, BufferPool(), grad
                )
            return *gradients, None, None, None
        parameter = ctx.parameter
        if grad_weight is not None and is_writable(parameter, ctx.next_functions[1][0]):
            if parameter.grad is None:
                parameter.grad = grad_weight.mul_(grad)
            else:
                parameter.grad.addcmul_(grad_weight, grad)
                ctx.pool.leave(grad_weight)
            grad_weight = None
        unscaled = (grad_hidden, grad_weight, grad_bias)
        return *(None if each is None else each * grad for each in unscaled), None, None, None


def _with_a_graph(
    inputs: tuple[Any, ...],
    targets: Tensor,
    dtype: torch.dtype,
    needs: tuple[bool, ...],
    grad: Tensor,
) -> _Gradients:
    """For create_graph=True, as in a gradient penalty, which needs all the logits at once."""
    # Views, or the gradient of a tied weight would take in the path through `hidden` too.
    own = [None if each is None else each.view_as(each) for each in inputs]
    logits = F.linear(*(None if each is None else each.to(dtype) for each in own))  # type: ignore[arg-type]
    wide = logits.to(torch.promote_types(dtype, torch.float32))
    loss = F.cross_entropy(wide, targets, reduction="sum")
    wanted: list[Any] = [each for each, is_needed in zip(own, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=True))
    return _Gradients(*(next(found) if is_needed else None for is_needed in needs))


def _run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    dtype: torch.dtype,
    needs: tuple[bool, ...],
    pool: BufferPool,
    scale: Tensor | None = None,
) -> tuple[Tensor, _Gradients]:
    """Products run in `dtype`, as autocast would run them; sums and softmax in at least fp32."""
    wide = torch.promote_types(dtype, torch.float32)
    gradients = _Gradients(
        torch.empty_like(hidden, dtype=wide) if needs[0] else None,
        pool.take(weight.shape, wide, weight.device) if needs[1] else None,
        weight.new_zeros(len(weight), dtype=wide) if needs[2] else None,
    )
    if gradients.weight is not None and not len(hidden):
        gradients.weight.zero_()  # otherwise the first chunk overwrites it
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    most = _CHUNK_ON_CPU if hidden.device.type == "cpu" else _CHUNK_ON_GPU
    words = len(weight)
    buffer = pool.take((most, words + -words % _ALIGNMENT), dtype, hidden.device)
    loss = hidden.new_zeros((), dtype=wide)
    chunks = -(-len(hidden) // most)  # of even size, since a short last one would be slow
    for number in range(chunks):
        rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
        chunk = hidden[rows]
        aligned = buffer[: len(chunk)]
        logits = aligned[:, :words]
        _project(chunk, weight, bias, logits)
        if words % _ALIGNMENT:
            aligned[:, words:] = -torch.inf
        slopes = aligned.to(wide)
        if scale is None and are_wanted():  # with a scale, these logits were made before
            note_predictions(slopes[:, :words], targets[rows])
        loss += _loss_and_slopes_(slopes, targets[rows, None], words)
        if not any(needs):
            continue
        if scale is not None:
            slopes.mul_(scale)
        if gradients.bias is not None:
            gradients.bias.add_(slopes[:, :words].sum(0))
        # With the padding, which is 0 now: a CPU's AMX kernels read one entry past an odd row.
        slopes = (slopes if dtype == wide else aligned.copy_(slopes))[:, :words]
        if gradients.hidden is not None and dtype == wide:
            torch.mm(slopes, weight, out=gradients.hidden[rows])
        elif gradients.hidden is not None:
            gradients.hidden[rows] = slopes @ weight
        if gradients.weight is not None:
            add_product_(gradients.weight, slopes.T, chunk, keep=number > 0)
    pool.leave(buffer)
    return loss, gradients


def _project(chunk: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    tile = _TILE_ON_CPU if chunk.is_cpu and chunk.element_size() > 2 else len(weight)
    for start in range(0, len(weight), tile):
        words = slice(start, start + tile)
        if bias is None:
            torch.mm(chunk, weight[words].T, out=logits[:, words])
        else:
            torch.addmm(bias[words], chunk, weight[words].T, out=logits[:, words])


def _loss_and_slopes_(logits: Tensor, targets: Tensor, words: int) -> Tensor:
    """Return the summed loss, and overwrite the logits with its gradient: softmax − one-hot."""
    if logits.is_cpu:  # where a second exp costs more than two maxima
        below_top = logits[:, :words].gather(1, targets) - logits.amax(1, keepdim=True)
        _torch.softmax_(logits)
        chosen = below_top + logits.amax(1, keepdim=True).log_()  # the target's may underflow
    else:
        _torch.log_softmax_(logits)
        chosen = logits[:, :words].gather(1, targets)  # so that a target past the words is an error
        logits.exp_()
    logits.scatter_add_(1, targets, torch.full_like(chosen, -1))
    return -chosen.sum()
