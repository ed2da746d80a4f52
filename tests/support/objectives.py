"""Each form of loss twice: as an Objective, and as the plain mean over a whole batch."""

import torch
import torch.nn.functional as F

from accum_impls import Objective, causal_lm
from tests.support.toy import mean_cross_entropy, shifted


def count_targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def summed(model, batch):
    return F.cross_entropy(*shifted(model, batch), reduction="sum")


def _summed_by_mask(model, batch):
    logits, targets = shifted(model, batch)
    losses = F.cross_entropy(logits, targets.clamp(min=0), reduction="none")
    return (losses * (targets != -100)).sum()


def _class_weighted(vocabulary, device):
    # Below 1, so that a whole window's count can be too.
    weights = torch.linspace(0.05, 0.9, vocabulary, dtype=torch.float64, device=device)

    def loss(model, batch):
        logits, targets = shifted(model, batch)
        return F.cross_entropy(logits, targets, weights.to(logits.dtype), reduction="sum")

    def count(batch):
        targets = batch["labels"][:, 1:]
        return (weights[targets.clamp(min=0)] * (targets != -100)).sum()

    return Objective(loss, count), lambda model, batch: mean_cross_entropy(model, batch, weights)


def _two_terms():
    def loss(model, batch):
        logits, targets = shifted(model, batch)
        return {
            "tokens": F.cross_entropy(logits, targets, reduction="sum"),
            "rows": logits[:, 0].square().sum(),
        }

    def count(batch):
        return {"rows": len(batch["labels"]), "tokens": count_targets(batch)}

    def reference(model, batch):
        by_row = shifted(model, batch)[0][:, 0].square().sum() / len(batch["labels"])
        return mean_cross_entropy(model, batch) + by_row

    return Objective(loss, count), reference


PLAIN = Objective(summed, count_targets)


def objective_and_reference(form, vocabulary, device):
    if form == "class_weights":
        return _class_weighted(vocabulary, device)
    if form == "two_terms":
        return _two_terms()
    objective = {
        "ignore_index": PLAIN,
        "multiplied_mask": Objective(_summed_by_mask, lambda batch: int(count_targets(batch))),
        "causal_lm": causal_lm(),
        "chunked_head": causal_lm(chunked_head=True),
    }[form]
    return objective, mean_cross_entropy
