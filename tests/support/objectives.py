"""The verifier's forms of loss, and those that only our own strategies are asked to handle."""

import torch

from accum_impls import Objective, Stream, causal_lm
from accum_impls.verify._cases import losses

PLAIN = Objective(losses.summed, losses.count_targets)


def objective_and_reference(form, vocabulary, device):
    if form == "class_weights":  # below 1, so that a whole window's count can be too
        return losses.class_weighted(
            torch.linspace(0.05, 0.9, vocabulary, dtype=torch.float64, device=device)
        )
    if form in ("causal_lm", "chunked_head"):
        return causal_lm(chunked_head=form == "chunked_head"), losses.mean_cross_entropy
    objective, reference = losses.objective_and_reference(form, vocabulary, device)
    if form == "multiplied_mask":
        objective = Objective(objective.loss, lambda batch: int(losses.count_targets(batch)))
    return objective, reference


def streamed(model, micro_batches, objective, **options):
    """A Stream in the shape of a strategy."""
    stream = Stream(model, objective, **options)
    for batch in micro_batches:
        stream.add(batch)
    return stream.finish()


def plain_loop(model, micro_batches, objective):
    count = sum(map(objective.count, micro_batches))
    for batch in micro_batches:
        (objective.loss(model, batch) / count).backward()
