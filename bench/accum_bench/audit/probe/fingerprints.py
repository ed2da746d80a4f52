"""What a batch holds, as sums that do not depend on how it is split or in which order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .settings import settings

IGNORED = -100
_BINS = 251
_LAYOUT = re.compile(r"position|cache|cu_seq|seq_idx|num_items")
_MOST_TENSORS = 64

_row_axes: dict[str, tuple[str, int]] = {}


def tensors_in(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif depth and isinstance(value, (list, tuple)):
        for each in value[:_MOST_TENSORS]:
            yield from tensors_in(each, path + "[]", depth - 1)
    elif depth and (isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__")):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for name, each in list(fields.items())[:_MOST_TENSORS]:
            yield from tensors_in(each, f"{path}.{name}", depth - 1)


def is_data(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.grad_fn is None


def fingerprint(tensors: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A histogram of each tensor of integers, and a few sums of each other. Zeros add nothing."""
    prints: dict[str, Tensor] = {}
    for path, tensor in tensors:
        if not (is_data(tensor) and tensor.dim() and tensor.numel()) or _LAYOUT.search(path):
            continue
        flat = tensor.detach().reshape(-1)
        if tensor.is_floating_point():
            flat = flat.float().nan_to_num(0, 0, 0)
            waves = torch.stack([flat.sin(), (7.3 * flat).sin()]).double()
            path, sums = f"{path} float", torch.cat([waves.sum(1), waves.square().sum(1)])
        elif tensor.is_complex() or _only_counts_up(tensor):
            continue
        else:
            sums = torch.bincount(flat.long().cpu() % _BINS, minlength=_BINS).int()
        prints[path] = prints.get(path, 0) + sums.cpu()
    return prints


def rows_of(tensors: list[tuple[str, Tensor]]) -> int | None:
    shaped = [(path, each) for path, each in tensors if each.dim()]
    if not shaped:
        return None
    is_one_row = all(len(each) == 1 for path, each in shaped if path.endswith("input_ids"))
    for path, tensor in shaped:
        if is_one_row and path.endswith("position_ids") and tensor.shape[:-1] == (1,):
            return max(int((tensor == 0).sum()), 1)  # rows that are packed into one
    # Recurrent models put time first. A first batch is a full one, so its size shows the axis.
    places = [(path, axis) for axis in (0, 1) for path, _ in shaped]
    tensors_by_path, model = dict(reversed(shaped)), shaped[0][0]
    full = (
        p for p in places if tensors_by_path[p[0]].shape[p[1] :][:1] == (settings().micro_batch,)
    )
    if model not in _row_axes:
        _row_axes[model] = next(full, places[0])
    path, axis = _row_axes[model] if _row_axes[model] in places else places[0]
    return next(iter(tensors_by_path[path].shape[axis:]), None)


def starts_of(tensors: list[tuple[str, Tensor]]) -> list[float]:
    """Enough of each row to tell whether two runs have the rows in the same order."""
    first = next(
        (each for _, each in tensors if is_data(each) and each.dim() > 1 and each.numel()), None
    )
    return [] if first is None else first.detach().flatten(1)[:, :2].abs().sum(1).tolist()


def countable(tensors: list[tuple[str, Tensor]]) -> dict[str, int]:
    """Numbers that a script could have taken for its count of targets."""
    counts = {}
    for path, tensor in tensors:
        if is_data(tensor) and tensor.dim() == 2 and not tensor.is_floating_point():
            if path.endswith("labels") or (tensor == IGNORED).any():
                counts["the labels before the shift"] = int((tensor != IGNORED).sum())
            elif path.endswith("attention_mask"):
                counts["the tokens of the attention mask"] = int(tensor.count_nonzero())
    return counts


def _only_counts_up(tensor: Tensor) -> bool:
    """Positions, which a model makes once for each batch and as long as its padding."""
    if tensor.shape[-1] < 3 or tensor.dtype == torch.bool:
        return False
    return bool((tensor == torch.arange(tensor.shape[-1], device=tensor.device)).all())
