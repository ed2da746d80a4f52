"""Models and losses in which a fault does not show at once. Their trials go through `check`."""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls import Objective
from accum_impls._objective import IGNORE_INDEX
from accum_impls.verify._cases.losses import count_targets, shifted, summed
from accum_impls.verify._cases.toy_model import Batch
from accum_impls.verify._subject import Subject


def kl_to_a_frozen_copy(subject: Subject) -> Subject:
    frozen = copy.deepcopy(subject.model).requires_grad_(False)

    def loss(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        (logits, targets), (first, _) = shifted(model, batch), shifted(frozen, batch)
        apart = F.kl_div(
            first.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True
        )
        return {
            "tokens": F.cross_entropy(logits, targets, reduction="sum"),
            "anchor": apart[targets != IGNORE_INDEX].sum(),
        }

    objective = Objective(loss, lambda b: dict.fromkeys(["tokens", "anchor"], count_targets(b)))
    return replace(subject, objective=objective, reference=None)


def head_of_zeros(subject: Subject) -> Subject:
    model: Any = copy.deepcopy(subject.model).requires_grad_()
    model.lm_head.weight = nn.Parameter(torch.zeros_like(model.lm_head.weight))
    return replace(subject, model=model)


def temperature_outside(subject: Subject) -> Subject:
    temperature = nn.Parameter(subject.trained[0].new_tensor(1.5))

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = shifted(model, batch)
        return F.cross_entropy(logits / temperature, targets, reduction="sum")

    return replace(subject, objective=Objective(loss, count_targets), reference=None)


def equal_counts(subject: Subject) -> Subject:
    """Every row counts once, and its trial takes them two at a time."""
    return replace(subject, objective=Objective(summed, lambda b: len(b["labels"])), reference=None)


def mean_inside_a_sum(subject: Subject) -> Subject:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = shifted(model, batch)
        return F.cross_entropy(logits, targets, reduction="sum") + 0.1 * logits.square().mean()

    return replace(subject, objective=Objective(loss, count_targets), reference=None)
