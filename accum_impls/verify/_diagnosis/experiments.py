"""Causes that no weighting shows, found by running the strategy again under other conditions."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from accum_impls._objective import Objective
from accum_impls.verify._diagnosis.evidence import Seen, multiple, same
from accum_impls.verify._errors import StrategyRaisedError
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.copies import copy_of
from accum_impls.verify._model.tensor_hooks import hooked, remove_hooks
from accum_impls.verify._session import Session
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Subject, Twin

CLIP_OUTSIDE = "Take the clipping out of the strategy, and clip once after it has returned."
_BESIDE_THE_EPSILON = 1e-3  # clip_grad_norm_ adds 1e-6 to the norm


def by_hooks(subject: Subject, seen: Seen) -> Finding | None:
    """Whether the strategy is right on a model without the hooks of its parameters."""
    if not (names := hooked(subject.model)):
        return None
    bare = replace(subject, model=copy_of(subject.model))
    remove_hooks(bare.model)
    twin = bare.for_logic()
    right, observed = sketch(twin.full_batch(seen.layout).gradient), _run(twin, seen.layout)
    tolerance = max(subject.noise, min(1e-6, seen.observation.comparison.error / 100))
    if not subject.control.agree(observed is not None and same(observed, right, tolerance)):
        return None
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return Finding(
        "clipped_per_micro_batch",
        f"A hook on {names[0]}{more} changes the gradient once for each micro-batch, and the full "
        "batch's only once. Without the hooks the gradient is right.",
        fix="Remove the hook, and change the gradient once, after the strategy has returned.",
    )


def by_a_larger_loss(subject: Subject, seen: Seen, tolerance: float) -> Finding | None:
    """For a gradient that is only too short: a denominator lets it double with the loss."""
    observed, comparison = seen.observation.sketches[0], seen.observation.comparison
    factor = subject.control.agree(multiple(observed, seen.right, tolerance))
    if factor is None or not 0 < factor < 1:
        return None
    again = _run(subject.with_loss_times(2).for_logic(), seen.layout)
    # A strategy that computes a loss of its own would not double either.
    tiny = _run(subject.with_loss_times(2**-20).for_logic(), seen.layout)
    if again is None or tiny is None or same(tiny, observed, _BESIDE_THE_EPSILON):
        return None
    if same(again, 2 * observed, max(tolerance, 1e-6)):
        return None
    clipped = (
        f"The gradient was clipped to a norm of {factor * comparison.distance.oracle_norm:.3g}"
    )
    if same(again, observed, _BESIDE_THE_EPSILON):
        explanation = f"{clipped} after the window. Its direction is right."
        return Finding("wrong_scale", explanation, fix=CLIP_OUTSIDE)
    return Finding("clipped_per_micro_batch", f"{clipped} inside the window.")


def by_moving_state(subject: Subject, seen: Seen) -> Finding | None:
    """Whether weights or buffers change between one call of the loss and the next."""
    moved: dict[str, None] = {}
    last: dict[str, str] = {}

    def state() -> dict[str, str]:
        return {name: repr(each.double().norm().item()) for name, each in watched()}

    def watched() -> list[tuple[str, Tensor]]:
        others = (*subject.outside, *subject.outside_buffers, *subject.outside_frozen)
        outside = [(f"tensor no. {n} outside the model", e) for n, e in enumerate(others, start=1)]
        return [(name, each.detach()) for name, each in (*own, *outside) if not each.is_complex()]

    def loss(model: Any, batch: Any) -> Any:
        moved.update({name: None for name, now in state().items() if last.get(name, now) != now})
        result = subject.objective.loss(model, batch)
        last.update(state())
        return result

    twin = replace(subject, objective=Objective(loss, subject.objective.count)).for_logic()
    own = [*twin.model.named_parameters(), *twin.model.named_buffers()]
    _run(twin, seen.layout)
    if not (names := subject.control.agree(list(moved))):
        return None
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return Finding(
        "moving_state",
        f"The strategy changes {names[0]}{more} between micro-batches, so each one has another "
        "loss than the full batch.",
    )


def _run(twin: Twin, layout: Layout) -> Tensor | None:
    session = Session(twin)
    try:
        gradient = session.accumulate(layout)
    except StrategyRaisedError:
        return None
    return twin.subject.control.agree(sketch(gradient) / session.loss_scale)
