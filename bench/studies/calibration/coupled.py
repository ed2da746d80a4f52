"""Specimens whose fault is in the model or the loss: their rows interact."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls import Objective
from accum_impls.verify._cases.losses import shifted
from accum_impls.verify._cases.toy_model import Batch
from accum_impls.verify._subject import Subject


class _NormalisingBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, hidden: Tensor, allowed: Tensor) -> Tensor:
        return self.norm(hidden.mT).mT


def batch_norm(subject: Subject) -> Subject:
    model: Any = copy.deepcopy(subject.model)
    model.blocks.append(_NormalisingBlock(len(model.direction)).to(model.direction))
    return replace(subject, model=model)


def whitened_advantages(subject: Subject) -> Subject:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        rewards = batch["noise"][:, 1:].flatten()
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-3)
        return (F.cross_entropy(*shifted(model, batch), reduction="none") * advantages).sum()

    return _with_loss(subject, loss)


def in_batch_negatives(subject: Subject) -> Subject:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits = shifted(model, batch)[0].unflatten(0, (len(batch["labels"]), -1))
        scores = logits[:, 0].tanh() @ logits[:, -1].tanh().T
        own = torch.arange(len(scores), device=scores.device)
        return F.cross_entropy(scores.to(logits.dtype), own, reduction="sum")

    return _with_loss(subject, loss, lambda batch: len(batch["labels"]))


def balance_loss(subject: Subject) -> Subject:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = shifted(model, batch)
        load = logits.softmax(-1).mean(0)
        balance = 0.01 * len(load) * load.square().sum() * (targets != -100).sum()
        return F.cross_entropy(logits, targets, reduction="sum") + balance

    return _with_loss(subject, loss, lambda batch: (batch["labels"][:, 1:] != -100).sum())


def _with_loss(
    subject: Subject, loss: Callable[[Any, Any], Tensor], count: Callable[[Any], Any] | None = None
) -> Subject:
    objective = Objective(loss, count or subject.objective.count)
    return replace(subject, objective=objective, reference=None)
