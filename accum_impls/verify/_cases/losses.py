"""Each form of loss twice: as an Objective, and as torch's own mean over a whole batch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls._objective import IGNORE_INDEX, Objective
from accum_impls.verify._cases.toy_model import Batch

MeanLoss = Callable[[nn.Module, Batch], Tensor]

SINGLE_TERM_FORMS = ("ignore_index", "multiplied_mask", "class_weights", "small_class_weights")
# The small ones give a micro-batch, or a whole window, a count below 1.
CLASS_WEIGHTS = {"class_weights": (1, 3.9), "small_class_weights": (0.02, 0.078)}
TWO_TERMS = "two_terms"


def objective_and_reference(
    form: str, vocabulary: int, device: torch.device
) -> tuple[Objective, MeanLoss]:
    if form in CLASS_WEIGHTS:
        return class_weighted(
            torch.linspace(*CLASS_WEIGHTS[form], vocabulary, dtype=torch.float64, device=device)
        )
    if form == TWO_TERMS:
        return Objective(_two_sums, _two_counts), _two_means
    objective = {
        "ignore_index": Objective(summed, count_targets),
        "multiplied_mask": Objective(_summed_by_mask, count_targets),
    }[form]
    return objective, mean_cross_entropy


def inputs_of(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "labels"}


def shifted(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Logits and targets, one row a position."""
    logits = model(**inputs_of(batch))["logits"][:, :-1].flatten(0, 1)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return logits.to(wide), batch["labels"][:, 1:].flatten()


def count_targets(batch: Batch) -> Tensor:
    return (batch["labels"][:, 1:] != IGNORE_INDEX).sum()


def summed(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(*shifted(model, batch), reduction="sum")


def mean_cross_entropy(model: nn.Module, batch: Batch, weights: Tensor | None = None) -> Tensor:
    """What the oracle is given: it uses no count of ours."""
    logits, targets = shifted(model, batch)
    if (targets == IGNORE_INDEX).all():
        return 0 * logits.sum()
    return F.cross_entropy(logits, targets, None if weights is None else weights.to(logits.dtype))


def class_weighted(weights: Tensor) -> tuple[Objective, MeanLoss]:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits, targets = shifted(model, batch)
        return F.cross_entropy(logits, targets, weights.to(logits.dtype), reduction="sum")

    def count(batch: Batch) -> Tensor:
        targets = batch["labels"][:, 1:]
        return (weights[targets.clamp(min=0)] * (targets != IGNORE_INDEX)).sum()

    return Objective(loss, count), partial(mean_cross_entropy, weights=weights)


def _summed_by_mask(model: nn.Module, batch: Batch) -> Tensor:
    logits, targets = shifted(model, batch)
    losses = F.cross_entropy(logits, targets.clamp(min=0), reduction="none")
    return (losses * (targets != IGNORE_INDEX)).sum()


def _two_sums(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    logits, targets = shifted(model, batch)
    return {
        "tokens": F.cross_entropy(logits, targets, reduction="sum"),
        "rows": logits[:, 0].square().sum(),
    }


def _two_counts(batch: Batch) -> dict[str, Tensor | float]:
    return {"rows": len(batch["labels"]), "tokens": count_targets(batch)}


def _two_means(model: nn.Module, batch: Batch) -> Tensor:
    by_row = shifted(model, batch)[0][:, 0].square().sum() / len(batch["labels"])
    return mean_cross_entropy(model, batch) + by_row
