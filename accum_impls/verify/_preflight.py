"""Finds out, on one micro-batch, what a user's model and objective allow a check to do."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._batches.rows import take_rows
from accum_impls._containers import tensors_in
from accum_impls._loss_graph.nodes import leaves_of
from accum_impls.verify._diagnosis.repeated_rows import refuse_a_mean
from accum_impls.verify._errors import UnusableError, blaming, quote
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._model.outside_tensors import (
    keeping_buffers,
    noting_parameters,
    trained_tensors_of,
)
from accum_impls.verify._model.randomness import reseed
from accum_impls.verify._precision import Precision, autocast, coarsest
from accum_impls.verify._signatures import sums_in
from accum_impls.verify._subject import Subject, Twin

# One pass may keep this much for backward, or as much as a float64 gradient if that is more.
_LEAST_BUDGET = 2**30


@dataclass(frozen=True)
class Preflight:
    is_random: bool
    own_precision: Precision
    obstacle_to_float64: str | None
    bytes_per_element: float  # kept for backward, for each element of a batch's tensors


def with_outside(subject: Subject, layout: Layout) -> Subject:
    """Finds what the loss trains beside the model. That comes before any backward pass."""
    try:
        twin = subject.as_it_is()
    except UnusableError:
        raise
    except Exception as error:
        raise UnusableError(f"The model cannot be copied: {quote(error)}") from error
    found: dict[int, Tensor] = {}
    with (
        blaming("The objective's loss"),
        keeping_buffers() as buffers,
        noting_parameters() as parameters,
        twin.running(),
        autocast(twin.autocast, subject.device),
    ):
        for piece in layout.micro_batches:
            found |= {id(each): each for each in trained_tensors_of(partial(twin.sums, piece))}
    models = subject.model, twin.model
    own = {id(each) for model in models for each in (*model.parameters(), *model.buffers())}
    untrained = {key: each for key, each in parameters.items() if key not in found}
    trained, state, frozen = (
        tuple(each for key, each in tensors.items() if key not in own)
        for tensors in (found, buffers, untrained)
    )
    subject = replace(subject, outside=trained, outside_buffers=state, outside_frozen=frozen)
    if not subject.trained:
        raise UnusableError("The model has no parameter that requires a gradient.")
    return subject


def run_preflight(subject: Subject, layout: Layout) -> Preflight:
    piece = next(
        (each for each in layout.micro_batches if any(subject.counts([each]).values())),
        layout.micro_batches[0],
    )
    twin = subject.as_it_is()
    with blaming("The objective's loss"):
        kept = _forward_and_backward(twin, piece)
        is_random = _is_random(twin, piece)
    own_precision = coarsest([torch.float32, *twin.dtypes])
    del twin
    obstacle = None
    try:
        twin = subject.for_logic()
        kept = _forward_and_backward(twin, piece)
        if (left := coarsest([torch.float64, *twin.dtypes])) in ("bf16", "fp16"):
            obstacle = f"a part of it stays in {left}"
        is_random = is_random or _is_random(twin, piece)  # a slow drift shows only here
    except Exception as error:
        obstacle = quote(error)
    if obstacle is None and not is_random:
        refuse_a_mean(twin, layout, has_failed=False)
    return Preflight(is_random, own_precision, obstacle, kept / _elements(piece))


def within_memory(subject: Subject, layout: Layout, trial: Preflight) -> Layout:
    """Cuts a full batch that one pass should not take, elsewhere than the user's split does.

    Rows that interact still show, since they meet other rows here than in the micro-batches.
    """
    budget = max(_LEAST_BUDGET, 8 * sum(each.numel() for each in subject.model.parameters()))
    largest = max(rows_in(piece) or 0 for piece in layout.micro_batches)
    totals = subject.counts(layout.parts)
    if subject.reference is not None and len(totals) > 1:
        return layout  # its means could not be weighted
    parts = []
    for whole in layout.parts:
        needed, rows = trial.bytes_per_element * _elements(whole), rows_in(whole)
        if needed <= budget or not rows:
            parts.append(whole)
            continue
        size = max(int(rows * budget / needed), largest + 1)
        parts += [take_rows(whole, slice(start, start + size)) for start in range(0, rows, size)]
    in_parts = subject.counts(parts)
    adds_up = all(math.isclose(in_parts.get(name, 0), total) for name, total in totals.items())
    return replace(layout, parts=parts) if adds_up else layout


def _forward_and_backward(twin: Twin, batch: Any) -> int:
    """Returns the bytes that were kept for backward, the weights aside."""
    subject, kept = twin.subject, {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def loss(model: nn.Module) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            total = twin.weighted(batch, dict.fromkeys(counts, 1.0))(model)
        if any(counts.values()):
            _require_gradient(subject, total, "The objective's loss")
        return total

    counts = subject.counts([batch])
    twin.gradient([loss])
    if subject.reference is not None and any(counts.values()):
        with (
            blaming("reference(model, batch)"),
            twin.running(),
            autocast(twin.autocast, subject.device),
        ):
            means = sums_in(twin.call(subject.reference, twin.model, twin.own(batch)))
        _require_gradient(subject, torch.stack([*means.values()]).sum(), "The reference")
    for parameter in twin.model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(kept.values())


def _require_gradient(subject: Subject, loss: Tensor, role: str) -> None:
    if not loss.requires_grad:
        raise UnusableError(f"{role} has no gradient. Look for no_grad(), detach() or item().")
    originals = {id(parameter) for parameter in subject.model.parameters()}
    if any(id(leaf) in originals for leaf in leaves_of(loss)):
        raise UnusableError(
            f"{role} uses your model itself, and has to use the one that it is given, a copy."
        )


def _is_random(twin: Twin, batch: Any) -> bool:
    """Whether a second pass gives another loss: by chance, or as spectral norm moves on."""
    subject, values = twin.subject, []
    with twin.running(), autocast(twin.autocast, subject.device):
        for seed in range(2):
            reseed(seed, subject.device)
            values.append([each.item() for each in twin.sums(batch).values()])
    if repr(values[0]) == repr(values[1]):
        return False
    # Some kernels add up in a different order each time.
    noise = 1e-13 if twin.widening else 1e-6
    return not all(math.isclose(a, b, rel_tol=noise) for a, b in zip(*values, strict=True))


def _elements(batch: Any) -> int:
    return max(1, sum(each.numel() for each in tensors_in(batch)))
