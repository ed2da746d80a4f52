"""What the tasks share: losses with one value a position, and pooling over positions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from accum_bench.data.collate import Batch
from accum_impls import Objective
from accum_impls.bench_api import IGNORE_INDEX

Terms = dict[str, Tensor]
Losses = Callable[[nn.Module, Batch], Terms]
Masks = Callable[[Batch], Terms]


def acted(batch: Batch) -> Tensor:
    """The positions whose next token is part of the completion."""
    return batch["labels"][:, 1:] != IGNORE_INDEX


def at_actions(scores: Tensor, batch: Batch) -> Tensor:
    return scores.gather(-1, batch["input_ids"][:, 1:, None])[..., 0]


def wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def pooled(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def as_sums(losses: Losses, masks: Masks) -> Objective:
    def loss(model: nn.Module, batch: Batch) -> Terms:
        where = masks(batch)
        return {name: (each * where[name]).sum() for name, each in losses(model, batch).items()}

    return Objective(loss, lambda batch: {name: m.sum() for name, m in masks(batch).items()})


def as_means(losses: Losses, masks: Masks) -> Callable[[nn.Module, Batch], Tensor]:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        where = masks(batch)
        chosen = [each[where[name]] for name, each in losses(model, batch).items()]
        return torch.stack([each.mean() if len(each) else each.sum() for each in chosen]).sum()

    return loss
