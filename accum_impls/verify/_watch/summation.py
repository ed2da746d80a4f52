"""Whether the gradient at a step is the sum of what arrived, and with which factor on each pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, cast

import torch
from torch import Tensor

from accum_impls._observer.records import StepRecord
from accum_impls.verify._diagnosis.evidence import least_squares, multiple, over, same
from accum_impls.verify._faults import Finding
from accum_impls.verify._policy import noise_in
from accum_impls.verify._precision import UNIT_ROUNDOFF, Precision

Place = tuple[int, int]  # a rank, and the position of a pass on it
UNDECIDED = "poor_baseline"  # there is no full batch to compare with


@dataclass
class Summation:
    """`factors` take in the ranks' average, a late division and the undoing of a loss scale."""

    arrived: dict[Place, Tensor]
    gradient: Tensor  # before clipping
    at_step: Tensor
    factors: dict[Place, float] = field(default_factory=dict)
    noise: float = 0.0  # of those factors
    error: float = 0.0
    after_clipping: float = 1.0  # a further factor
    finding: Finding | None = None

    @property
    def is_uniform(self) -> bool:
        own = {
            (rank, round(math.log(f), 3) if f > 0 else 0) for (rank, _), f in self.factors.items()
        }
        return len(own) == len({rank for rank, _ in own})


def summation_of(records: list[StepRecord], earlier: Tensor | None) -> Summation:
    """`earlier` is the gradient of the step before."""
    first, ranks = records[0], len(records)
    precision = cast(Precision, min(each["precision"] for each in records))
    tolerance = noise_in(precision)
    arrived = {
        (record["rank"], position): _joined(records, each["arrived"])
        for record in records
        for position, each in enumerate(record["passes"])
    }
    held = [_joined(records, each["held"]) != 0 for each in records]
    own = [_joined(records, (each["clipped"] or [each["at_step"]])[0]) for each in records]
    gradient = _gathered(own, held)
    at_step = _gathered([_joined(records, each["at_step"]) for each in records], held)
    is_known = torch.stack(held).any(0)
    found = Summation(
        {place: each * is_known for place, each in arrived.items()}, gradient, at_step
    )
    if not all(each.isfinite().all() for each in (gradient, at_step, *arrived.values())):
        found.finding = Finding("non_finite", "The gradient is not finite.")
        return found
    pairs = zip(own, held, strict=True)
    if not all(same(each, gradient * mask, tolerance) for each, mask in pairs):
        found.finding = _apart(records)
        return found
    found.factors = dict.fromkeys(arrived, 1 / ranks / first["loss_scale"])
    if not any(each.any() for each in found.arrived.values()):
        return found
    _fit(found, records, earlier, tolerance)
    if first["clipped"] is not None and found.finding is None:
        after = _gathered([_joined(records, (e["clipped"] or ([], []))[1]) for e in records], held)
        if (factor := multiple(at_step, after, tolerance)) is None:
            found.finding = _changed_late(at_step)
        elif abs(factor - 1) > tolerance:
            found.after_clipping = factor
            found.factors = {place: each * factor for place, each in found.factors.items()}
    _round(found, records, precision)
    return found


def _joined(records: list[StepRecord], samples: list[Tensor | None] | list[Tensor]) -> Tensor:
    """Scaled so that its length estimates that of the whole gradient."""
    sizes = torch.tensor(records[0]["sizes"], dtype=torch.float64, device="cpu")
    counts = [min(map(len, each)) for each in zip(*(e["held"] for e in records), strict=True)]
    parts = [
        sizes.new_zeros(count) if each is None else each if len(each) == count else each[:count]
        for count, each in zip(counts, samples, strict=True)
    ]
    repeats = torch.tensor(counts, device="cpu")
    return torch.cat(parts) * (sizes / repeats).sqrt().repeat_interleave(repeats)


def _gathered(parts: list[Tensor], held: list[Tensor]) -> Tensor:
    whole = torch.zeros_like(parts[0])
    for part, mask in zip(parts[::-1], held[::-1], strict=True):
        whole = part.where(mask, whole)
    return whole


def _apart(records: list[StepRecord]) -> Finding:
    if len({each["weights"] for each in records}) > 1:
        text = "The ranks hold different weights and gradients. Either nothing syncs them, or each "
        return Finding(UNDECIDED, text + "has its own part of the model.")
    return Finding("not_synced", "The ranks step on different gradients.")


def _changed_late(gradient: Tensor) -> Finding:
    if not gradient.any():
        return Finding("gradients_lost", "The gradient is cleared before the optimizer's step.")
    text = "After the last backward pass the script changes the gradient, and by no single factor."
    return Finding(UNDECIDED, text)


def _fit(
    found: Summation, records: list[StepRecord], earlier: Tensor | None, tolerance: float
) -> None:
    places = [place for place, each in found.arrived.items() if each.any()]
    kept = _unclamped(records, found.gradient)
    target = found.gradient * kept

    def fits(groups: list[list[Place]], *others: Tensor) -> bool:
        columns = [torch.stack([found.arrived[p] for p in each]).sum(0) * kept for each in groups]
        weights = least_squares([*columns, *others], target)
        if weights is None or target.count_nonzero() <= len(weights) > 1:
            return False
        parts = [w * each for w, each in zip(weights, [*columns, *others], strict=True)]
        factors = {place: w for w, each in zip(weights, groups, strict=False) for place in each}
        # Rounding follows the passes' own lengths, also where they cancel.
        lengths = [float(w * found.arrived[place].norm()) for place, w in factors.items()]
        size = max(float(target.norm()), math.hypot(*lengths))
        error = over(float((target - torch.stack(parts).sum(0)).norm()), size)
        if not size or error > tolerance:
            return False
        for rank, position in found.factors:  # a pass without a gradient goes with its neighbours
            near = min(factors, key=lambda each: (each[0] != rank, abs(each[1] - position)))
            is_lost = abs(factors[near]) * found.arrived[near].norm() <= tolerance * size
            is_lost = is_lost and abs(factors[near]) < 0.01 * max(map(abs, factors.values()))
            found.factors[rank, position] = 0.0 if is_lost else factors[near]
        found.error = error
        return True

    passes = {(e["rank"], n): one for e in records for n, one in enumerate(e["passes"])}
    # One factor for all, for each term that is kept apart, for each rank, line or pass.
    keys: list[Callable[[Place], Any]] = [
        lambda _: 0,
        lambda place: passes[place]["aside"],
        lambda place: place[0],
        lambda place: passes[place]["site"],
        lambda place: place,
    ]
    for key in keys:
        if fits([list(own) for _, own in groupby(sorted(places, key=key), key)]):
            return
    had_one = any(each["passes"] and each["passes"][0]["found_a_gradient"] for each in records)
    is_earlier = (
        earlier is not None and earlier.shape == target.shape and fits([places], earlier * kept)
    )
    if _is_clamped_each_time(found, records, tolerance):
        text = "The script's own code clamps the running sum after each micro-batch."
        found.finding = Finding("clipped_per_micro_batch", text)
    elif is_earlier or (had_one and not any(each["clips"][1:] for each in records)):
        text = "The step's gradient still holds that of an earlier window."
        fix = "Call zero_grad() after each optimizer step."
        found.finding = Finding("stale_gradients", text, fix=fix)
    elif any(each["is_changed_late"] for each in records) or not target.any():
        found.finding = _changed_late(target)
    elif len(records) > 1 and same(_nearest(found), target, noise_in("bf16")):
        text = "The synced gradient is the ranks' sum only as far as 16 bits go, as if compressed."
        found.finding = Finding(UNDECIDED, text)
    elif len(places) > target.count_nonzero() // 4:
        found.finding = Finding(UNDECIDED, "The gradient is not the plain sum of what arrived.")
    else:
        cause = "unexplained" if records[0]["precision"] == "fp32" else "precision_loss"
        fix = "Look for code or a hook that changes gradients inside the window."
        text = "The gradient at the step is no weighted sum of those that arrived."
        found.finding = Finding(cause, text, fix=fix if cause == "unexplained" else None)


def _is_clamped_each_time(found: Summation, records: list[StepRecord], tolerance: float) -> bool:
    scales = _joined(records, [torch.ones_like(each) for each in records[0]["held"]])
    limits = (found.gradient / scales).abs().max() * scales
    running = torch.zeros_like(found.gradient)
    for each in found.arrived.values():
        running = (running + each).clamp(-limits, limits)
    at_once = torch.stack(list(found.arrived.values())).sum(0).clamp(-limits, limits)
    return same(running, found.gradient, tolerance) and not same(at_once, running, tolerance)


def _nearest(found: Summation) -> Tensor:
    total = torch.stack(list(found.arrived.values())).sum(0)
    return total * over(float(total @ found.gradient), float(total @ total))


def _unclamped(records: list[StepRecord], gradient: Tensor) -> Tensor:
    """Leaves out the elements that the script has cut off at one value."""
    everything = torch.ones_like(gradient, dtype=torch.bool)
    if not any(each["is_changed_late"] for each in records):
        return everything
    ones = [torch.ones_like(each) for each in records[0]["held"]]
    size = (gradient / _joined(records, ones)).abs()
    is_cut = size >= size.max() * (1 - 1e-9)
    return ~is_cut if 1 < is_cut.sum() < 0.9 * size.count_nonzero() else everything


def _round(found: Summation, records: list[StepRecord], precision: Precision) -> None:
    """In 16 bits a fitted factor is rough. Where only the ranks' average made it, it is known."""
    if precision == "fp32":
        return
    found.noise = 2 * UNIT_ROUNDOFF[precision]
    scales = (1, records[0]["loss_scale"])
    known = [1 / ranks / scale for ranks in (1, len(records)) for scale in scales]
    is_late = any(each["is_changed_late"] for each in records) and scales[1] == 1
    for each in () if is_late or found.after_clipping != 1 else known:
        if all(math.isclose(f, each, rel_tol=found.noise) for f in found.factors.values()):
            found.factors, found.noise = dict.fromkeys(found.factors, each), 0.0


def is_like_clipping(found: Summation) -> bool:
    """Each pass keeps the product of the later factors, which are below 1 and follow the data."""
    own = [factor for (rank, _), factor in found.factors.items() if rank == 0]
    steps = [over(first, later) for first, later in pairwise(own)]
    is_regular = len(steps) > 1 and math.isclose(min(steps), max(steps), rel_tol=1e-4)
    return bool(steps) and max(steps) < 1 + 1e-4 and not is_regular
