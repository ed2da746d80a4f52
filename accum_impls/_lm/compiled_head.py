"""The chunked head behind a model that is compiled as a whole.

Deferred logits cannot go through a compiled graph. So the head hands its input on unchanged, the
model is given no labels, and the cross-entropy is taken outside, if a trial shows it the same.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._core.autocast import matmul_dtype
from accum_impls._lm import opaque_loss, trial_passes
from accum_impls._lm.deferred_logits import DeferredLogits, deferring
from accum_impls._lm.forward import TARGETS, Output
from accum_impls._lm.labels import next_tokens, tracked
from accum_impls._lm.model_io import accepts, head_of, logits_of, summed_cross_entropy, to_device


def with_the_head_outside(
    model: nn.Module, head: Any, inputs: dict[str, Any], batch: Mapping[str, Any]
) -> Output:
    with _skipping(head):
        hidden = logits_of(model(**{n: v for n, v in inputs.items() if n not in TARGETS}))
    targets = next_tokens(batch)
    with deferring(head):
        logits = head(hidden)
    on_device = tracked(to_device(hidden.device, targets), targets)
    return Output(summed_cross_entropy(logits, on_device), False, None)


def head_may_run_outside(model: nn.Module, inputs: Mapping[str, Any]) -> bool:
    """Whether the logits are the head's own, and the loss their plain cross-entropy."""
    head: Any = head_of(model)
    sample, targets = trial_passes.labelled_sample(model, inputs)
    del sample["labels"]
    with torch.no_grad(), deferring(head) as calls:
        logits = logits_of(trial_passes.run(model, sample))
        is_whole = isinstance(logits, DeferredLogits) and logits.positions.flatten().tolist() == [
            *range(trial_passes.LABELLED_TOKENS)
        ]
        if accepts(model, "labels"):
            trial_passes.run(model, sample | targets)
    if not is_whole or any(each.computed_for for each in calls):
        return False
    # An autocast of the model's own would be missing outside it.
    if calls[0].dtype != matmul_dtype(head.weight):
        return False
    with torch.no_grad(), _skipping(head):
        if logits_of(trial_passes.run(model, sample)).shape != calls[0].hidden.shape:
            return False
    return not accepts(model, "labels") or opaque_loss.is_plain(model, inputs, may_be_opaque=False)


@contextmanager
def _skipping(head: nn.Module) -> Iterator[None]:
    vars(head)["forward"] = _unchanged  # the same function each time, or it would compile again
    try:
        yield
    finally:
        del vars(head)["forward"]


def _unchanged(input: Tensor) -> Tensor:
    return input
