"""Finds out what a model does with its logits and labels, by running it on a few tokens."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls.autocast import without_autocast
from accum_impls.graph import leaves_of
from accum_impls.in_place import is_plain_linear
from accum_impls.language_model.calling import (
    accepts,
    bypassing,
    head_of,
    logits_of,
    loss_of,
    summed_cross_entropy,
)
from accum_impls.objective import IGNORE_INDEX

_POSITIONS = 6
# Two fp32 cross-entropies of the same logits agree to about 1e-7.
_SAME_LOSS = 2e-6


def sample_of(inputs: Mapping[str, Any], labels: Tensor) -> dict[str, Any]:
    """A few unmasked tokens of one row. Other inputs, such as images, need the whole batch."""
    per_token = {
        name
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.shape[:2] == labels.shape
    }
    if any(isinstance(v, Tensor) and v.ndim and k not in per_token for k, v in inputs.items()):
        return dict(inputs)
    sample = dict(inputs)
    for name in per_token:  # repeated, in case the row is shorter than the sample
        sample[name] = torch.cat([inputs[name][:1, :_POSITIONS]] * _POSITIONS, 1)[:, :_POSITIONS]
    if "attention_mask" in per_token:
        sample["attention_mask"] = torch.ones_like(sample["attention_mask"])
    return sample


def has_own_loss(model: nn.Module, sample: dict[str, Any]) -> bool:
    """Whether the loss that the model returns is more than the next token's cross-entropy."""
    tokens = sample.get("input_ids", sample.get("inputs_embeds"))
    if tokens is None or tokens.is_meta or not accepts(model, "labels"):
        return False
    labels = torch.arange(tokens.shape[1], device=tokens.device).remainder(2).repeat(len(tokens), 1)
    labels[:, : tokens.shape[1] // 2] = IGNORE_INDEX  # a miscounted mean shows only with a mask
    with _as_a_trial(model), _cut_after(head_of(model)) as cuts:
        output = _call(model, sample | {"labels": labels})
        own = loss_of(output)
        if own is None:
            return False
        try:
            logits = logits_of(output)
        except TypeError:
            return True  # given labels it keeps its logits to itself, so there is no telling
        if logits.shape[:2] != labels.shape:
            return True  # it adds positions, as prompt tuning does, and lines the labels up itself
        plain = summed_cross_entropy(logits, labels) / (labels[:, 1:] != IGNORE_INDEX).sum()
        # A term that reaches the weights past the logits counts, however small it is today.
        if {id(leaf) for leaf in leaves_of(own)} - {id(leaf) for leaf in leaves_of(plain)}:
            return True
        tolerance = max(_SAME_LOSS, 4 * torch.finfo(own.dtype).eps)
        if differ(own, plain, tolerance):
            return True
        if not cuts or not own.requires_grad:
            return False
        (own_slope,) = torch.autograd.grad(own, cuts[-1], retain_graph=True)
        (plain_slope,) = torch.autograd.grad(plain, cuts[-1])
        return differ(own_slope, plain_slope, max(tolerance, torch.finfo(own_slope.dtype).eps))


def obstacle_to_chunking(model: nn.Module, sample: dict[str, Any]) -> str | None:
    """Why the head cannot be computed apart from the model, if it cannot."""
    head = head_of(model)
    if head is None:
        return "has neither get_output_embeddings() nor lm_head"
    if not is_plain_linear(head):
        return f"has a head ({type(head).__name__}) that is not a plain nn.Linear"
    try:
        with _as_a_trial(model), bypassing(head) as calls:
            logits = logits_of(_call(model, sample))
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        with _as_a_trial(model):
            _call(model, sample)  # an error that is not about the head is the caller's to see
        return "depends on the shape of its logits"
    if len(calls) != 1:
        return f"calls its head {len(calls)} times in a forward pass"
    if not calls[0].reached(logits):
        return "changes its logits after the head, for example by a soft cap or a scale"
    return None


def hidden_of(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """What goes into the head of a model that has no obstacle to chunking."""
    head = head_of(model)
    assert head is not None
    with _as_a_trial(model), bypassing(head) as calls:
        _call(model, inputs)
    return calls[0].hidden.detach()


def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first.double() - second.double()).norm() > tolerance * second.double().norm())


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """Forward on copies of the buffers, so that running statistics do not see the sample."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return torch.func.functional_call(model, buffers, (), inputs)


@contextmanager
def _as_a_trial(model: nn.Module) -> Iterator[None]:
    device = next(model.parameters()).device
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        torch.enable_grad(),
        _keeping_needed_autocast(model, device),
    ):
        yield


def _keeping_needed_autocast(model: nn.Module, device: torch.device) -> AbstractContextManager[Any]:
    """Full precision gives the sharper answer, but a model of mixed dtypes needs autocast."""
    is_mixed = len({parameter.dtype for parameter in model.parameters()}) > 1
    return nullcontext() if is_mixed else without_autocast(device)


@contextmanager
def _cut_after(head: nn.Module | None) -> Iterator[list[Tensor]]:
    """Replace the head's output by well-spread logits that are not connected to the model."""
    cuts: list[Tensor] = []

    def cut(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        cuts.append((3 * torch.randn_like(output)).requires_grad_())
        return cuts[-1].clone()  # a leaf cannot be changed in place

    with ExitStack() as hooks:
        if head is not None:
            hooks.enter_context(head.register_forward_hook(cut))
        yield cuts
