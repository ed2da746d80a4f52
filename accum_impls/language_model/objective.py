"""Chooses, once for each model, the cheapest way to its exact summed loss."""

import warnings
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accum_impls.in_place import is_compiled
from accum_impls.language_model import padding, probe
from accum_impls.language_model.calling import (
    accepts,
    bypassing,
    head_of,
    logits_of,
    loss_of,
    next_tokens,
    summed_cross_entropy,
)
from accum_impls.language_model.chunked_head import chunked_cross_entropy
from accum_impls.objective import IGNORE_INDEX, Objective
from accum_impls.parallel import fsdp2_modules, unwrap


class _Path(Enum):
    CHUNKED = auto()
    CHUNKED_AND_CAUSAL = auto()
    ALL_LOGITS = auto()
    OWN_LOSS = auto()


# Kept by model, not by objective: a loop may well call causal_lm() anew for every window.
_paths: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], _Path]] = WeakKeyDictionary()
_warned: WeakKeyDictionary[nn.Module, set[bool]] = WeakKeyDictionary()

_OWN_LOSS = (
    "has a loss of its own. It is kept, and adds up to the full batch's only if it is a mean "
    "over the next-token targets, which a router's balance loss is not"
)


def causal_lm(chunked_head: bool = False) -> Objective:
    """The objective of a transformers-style causal language model.

    A batch is a mapping of the model's inputs and unshifted `labels`, with -100 where there is no
    target. It may stay on the CPU. With `chunked_head`, logits are computed for supervised
    positions only, a chunk at a time; a model for which that would not be exact takes the plain
    path, with one warning.
    """

    def loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        return _summed_loss(model, batch, chunked_head)

    return Objective(loss, _count)


def _count(batch: Mapping[str, Any]) -> Tensor:
    # Nothing predicts the first token, so its label never enters the loss.
    return (_labels(batch)[:, 1:] != IGNORE_INDEX).sum()


def _labels(batch: Mapping[str, Any]) -> Tensor:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        raise ValueError(
            "causal_lm() needs a batch that is a mapping with a `labels` tensor of shape "
            "(rows, positions): the input ids, with -100 on padding and prompts."
        )
    return labels


def _summed_loss(model: nn.Module, batch: Mapping[str, Any], chunked_head: bool) -> Tensor:
    inner, labels = unwrap(model), _labels(batch)
    device = next(inner.parameters()).device
    inputs = {name: _to(device, value) for name, value in batch.items() if name != "labels"}
    if hasattr(getattr(inner, "config", None), "use_cache") and accepts(inner, "use_cache"):
        inputs.setdefault("use_cache", False)
    path = _choose_path(model, inputs, labels, chunked_head)
    if path is _Path.CHUNKED_AND_CAUSAL and padding.only_trails(batch["attention_mask"], labels):
        inputs = padding.without_mask(inputs)
    if path in (_Path.CHUNKED, _Path.CHUNKED_AND_CAUSAL):
        return _chunked_loss(model, inputs, labels)
    if path is _Path.OWN_LOSS:
        return _own_loss(model, inputs, _to(device, labels))
    return summed_cross_entropy(logits_of(model(**inputs)), _to(device, labels))


def _choose_path(
    model: nn.Module, inputs: dict[str, Any], labels: Tensor, chunked_head: bool
) -> _Path:
    inner = unwrap(model)
    compiled = any(map(is_compiled, (model, getattr(model, "module", model), inner)))
    sharded = bool(fsdp2_modules(inner.modules()))
    known = _paths.setdefault(inner, {})
    key = (chunked_head, compiled, sharded, inner.training, id(head_of(inner)), frozenset(inputs))
    if key in known:
        return known[key]
    sample = probe.sample_of(inputs, labels)
    path, obstacle = _Path.ALL_LOGITS, None
    if probe.has_own_loss(inner, sample):
        path, obstacle = _Path.OWN_LOSS, _OWN_LOSS
    elif chunked_head and sharded and not _keeps_its_head_whole(inner):
        obstacle = "is sharded in a way that leaves its head whole only inside the head's forward"
    elif chunked_head:
        obstacle = "is compiled" if compiled else probe.obstacle_to_chunking(inner, sample)
        path = _Path.ALL_LOGITS if obstacle else _Path.CHUNKED
        if not obstacle and padding.never_looks_ahead(inner, sample):
            path = _Path.CHUNKED_AND_CAUSAL
    if obstacle and chunked_head not in _warned.setdefault(inner, set()):
        _warned[inner].add(chunked_head)
        lead = "(chunked_head=True) falls back to the plain path" if chunked_head else "()"
        warnings.warn(f"causal_lm{lead}: {type(inner).__name__} {obstacle}.", stacklevel=2)
    known[key] = path
    return path


def _keeps_its_head_whole(model: nn.Module) -> bool:
    """Under FSDP2: whether the head is in the root's unit, which reshards in its only hook."""
    head = head_of(model)
    holders = [unit for unit in fsdp2_modules(model.modules()) if head in unit.modules()]
    return holders == [model] and len(model._forward_hooks) == 1


def _chunked_loss(model: nn.Module, inputs: dict[str, Any], labels: Tensor) -> Tensor:
    inner = unwrap(model)
    head: Any = head_of(inner)
    # With labels on the CPU, finding the supervised positions does not wait for the GPU.
    targets = next_tokens(labels).flatten()
    positions = (targets != IGNORE_INDEX).nonzero().squeeze(1)

    def replace_output(_: nn.Module, args: Any, output: Any) -> Tensor:
        # A hook, so that DDP sees the loss as the output and finds every parameter behind it.
        logits = logits_of(output)
        if (
            len(calls) != 1
            or calls[0].hidden.shape[:2] != labels.shape
            or (logits.requires_grad and not calls[0].reached(logits))
        ):
            _paths.pop(inner)
            raise RuntimeError(
                f"{type(inner).__name__} does not use its head as it did when first checked, or "
                "not on every position. Use causal_lm() without chunked_head."
            )
        device = calls[0].hidden.device
        hidden = calls[0].hidden.flatten(0, 1).index_select(0, _to(device, positions))
        supervised = _to(device, targets[positions])
        return chunked_cross_entropy(hidden, head.weight, head.bias, supervised)

    precedes_fsdp2 = bool(fsdp2_modules([inner]))
    with (
        bypassing(head) as calls,
        inner.register_forward_hook(replace_output, prepend=precedes_fsdp2),
    ):
        return model(**inputs)


def _own_loss(model: nn.Module, inputs: dict[str, Any], labels: Tensor) -> Tensor:
    count = _count({"labels": labels})
    # A mean over no targets is 0 ÷ 0. Lend the model one target; × count takes it back.
    labels = labels.clone()
    labels[0, -1] = torch.where(count == 0, 0, labels[0, -1])
    mean = loss_of(model(**inputs, labels=labels))
    assert mean is not None
    return torch.where(count == 0, 0, mean).double() * count


def _to(device: torch.device, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, non_blocking=device.type != "cpu")
