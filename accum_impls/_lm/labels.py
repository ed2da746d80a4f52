"""A batch's labels: how they can be counted, and their values on the host."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from accum_impls import _torch
from accum_impls._batches.packs import read_pack
from accum_impls._batches.rows import RECORD
from accum_impls._containers import member, values_in
from accum_impls._objective import IGNORE_INDEX

_MOVES = {"__getitem__", "clone", "contiguous", "flatten", "long", "pad", "reshape", "roll", "view"}
_PLACES = {"cuda", "to"}
_QUESTIONS = {"__get__", "__len__", "dim", "numel", "size"}


def labels_of(batch: Mapping[str, Any]) -> Tensor:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        raise ValueError(
            "causal_lm() needs a batch that is a mapping with a `labels` tensor of shape "
            "(rows, positions): the input ids, with -100 on padding and prompts."
        )
    return labels


def next_tokens(batch: Mapping[str, Any]) -> Tensor:
    """Each position's target. Padding the labels spares a copy of the sliced logits."""
    labels, shifted = labels_of(batch), batch.get("shift_labels")
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if shifted is None else shifted


def count_targets(batch: Mapping[str, Any]) -> Tensor:
    # Nothing predicts a row's first token, so its label never enters the loss.
    if member(batch, RECORD) is None and (pack := read_pack(batch)) is not None:
        batch = pack.tokens()
    labels, shifted = labels_of(batch), batch.get("shift_labels")
    return ((labels[:, 1:] if shifted is None else shifted) != IGNORE_INDEX).sum()


# A model may ignore `shift_labels`, and some decoders shift nothing.
COUNTS: list[Callable[[Mapping[str, Any]], Tensor]] = [
    count_targets,
    lambda batch: (labels_of(batch)[:, 1:] != IGNORE_INDEX).sum(),
    lambda batch: (labels_of(batch) != IGNORE_INDEX).sum(),
]


class Labels(Tensor):
    """Shifts and reshapes are repeated on the host's copy, so reading that waits for no GPU."""

    _on_host: Tensor
    _version_then: int
    computations: list[str]  # all else that was done with these labels, or those they came from

    @staticmethod
    def of(on_device: Tensor, on_host: Tensor, computations: list[str] | None = None) -> Tensor:
        if on_device.is_inference():  # it has no version to show a change by
            return on_device
        labels = on_device.as_subclass(Labels)
        labels._on_host, labels._version_then = on_host, _torch.version_of(on_device)
        labels.computations = [] if computations is None else computations
        return labels

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types != (cls,) and any(kind not in (cls, Tensor) for kind in types):
            return NotImplemented
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with _torch.without_subclass_functions():
            result = func(*args, **kwargs)
            if name in _QUESTIONS and not isinstance(result, Tensor):
                return result
            tensors = [each for each in values_in((args, kwargs)) if isinstance(each, Tensor)]
            own = next((each for each in tensors if isinstance(each, cls)), None)
            if own is None or not hasattr(own, "computations"):
                return result
            if _torch.version_of(own) == own._version_then and len(tensors) == 1 and args[0] is own:
                if name in _MOVES:
                    moved = func(own._on_host, *args[1:], **kwargs)
                    return cls.of(result, moved, own.computations)
                if name in _PLACES and result.dtype == own.dtype:
                    return cls.of(result, own._on_host, own.computations)
            own.computations.append(name)
            return result


def tracked(on_device: Tensor, original: Tensor) -> Tensor:
    return on_device if on_device.is_cpu else Labels.of(on_device, original)


def on_host(labels: Tensor) -> Tensor:
    with _torch.without_subclass_functions():
        if hasattr(labels, "_on_host") and _torch.version_of(labels) == labels._version_then:  # type: ignore[attr-defined]
            return labels._on_host.cpu()
        return labels.as_subclass(Tensor).cpu()
