"""The verdict on one step's gradient, and its cause."""

import math
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from accum_bench.frameworks.harness import Batch, K
from accum_bench.survey.worker.observation import Window
from accum_bench.survey.worker.reference import Answer, Reference
from accum_impls.bench_api import (
    Column,
    Finding,
    Sample,
    combine,
    compare,
    distance,
    is_reweighted,
    judge_in_fp32,
    multiple,
    name_weighting,
    ratio,
    right_weights,
    same,
    sketch,
    surviving_error,
    tolerance_used,
    with_fixed_k,
)

# fp32 gradients fit a weighting to about 1e-6, and the mildest fault is about 1e-2.
_FIT = 1e-4
_ADDS_UP = 1e-8
_OF_WHOLE_MICRO_BATCHES = ("mean_of_means", "not_divided", "short_window")


def measure(gradients: list[Batch], answer: Answer) -> dict[str, Any]:
    """The worst rank's figures, and a fail that `name_cause` may still withdraw."""
    distances = [distance(each, answer.gradient) for each in gradients]
    worst = max(distances, key=lambda each: each.relative)
    used = max(tolerance_used(each, answer.baseline, "fp32") for each in distances)
    # Some true gradients, such as a key bias's, are zero.
    errors = {
        name: ratio(worst.by_parameter[name], right.norm().item())
        for name, right in answer.gradient.items()
        if right.norm() > 1e-4 * worst.oracle_norm
    }
    angles: list[Any] = [compare(each, answer.gradient).angle for each in gradients]
    parameter = max(errors, key=errors.__getitem__)
    ruling = judge_in_fp32(worst.relative, used, answer.baseline.relative, has_pattern=None)
    return {
        "verdict": "pass" if ruling == "pass" else "fail",
        "error": worst.relative,
        "surviving_error": None if None in angles else surviving_error(max(angles)),
        "tolerance_used": used,
        "worst_parameter": parameter,
        "worst_error": errors[parameter],
    }


def name_cause(
    reference: Reference, rows: list[Batch], window: Window, gradients: list[Batch], answer: Answer
) -> Finding | None:
    """None where rounding cannot be ruled out."""
    if not all(each.isfinite().all() for gradient in gradients for each in gradient.values()):
        return Finding("non_finite", "The gradient holds NaN or infinity.")
    observed, *others = (
        sketch({name: each[name] for name in answer.gradient}) for each in gradients
    )
    if not all(same(each, observed, _FIT) for each in others):
        return Finding("not_synced", "The ranks stepped with different gradients.")
    columns, right = columns_of(reference, rows, window), sketch(answer.gradient)
    figures = measure(gradients, answer)
    finding = _by_weights(Sample(columns, observed, min(_FIT, figures["error"] / 3)))
    if same(combine(columns, right_weights(columns)), right, _ADDS_UP):
        ruling = judge_in_fp32(
            figures["error"],
            figures["tolerance_used"],
            answer.baseline.relative,
            has_pattern=is_reweighted([each.gradient for each in columns], right, observed),
        )
        return finding if ruling == "fail" else None
    if not same(observed, right, _FIT) and (factor := multiple(observed, right, _FIT / 10)):
        return Finding("wrong_scale", f"The direction is right, and the size is × {factor:.4g}.")
    coupled = "rows interact in this model, so no weighting of micro-batches is exact."
    is_named = finding is not None and finding.cause in _OF_WHOLE_MICRO_BATCHES
    if not is_named:  # a wrong weighting that dwarfs the interaction is the thing to mend first
        gap = ((observed - right).norm() / observed.norm()).item()
        finding = _by_weights(Sample(columns, observed, min(gap / 10, 0.05)))
        is_named = finding is not None and finding.cause in _OF_WHOLE_MICRO_BATCHES
    if finding and is_named:
        return Finding(finding.cause, f"{finding.explanation} Besides, {coupled}")
    explanation = coupled.capitalize()
    if (factor := _factor_on_the_balance_loss(reference, rows, window, columns, observed)) > 1.5:
        explanation += f" Its balance loss is also never divided, and {factor:.0f} times too large."
    return Finding("batch_coupled", explanation)


def columns_of(reference: Reference, rows: list[Batch], window: Window) -> list[Column]:
    columns = []
    for rank, pieces in enumerate(window):
        for position, numbers in enumerate(pieces):
            piece = [rows[number] for number in numbers]
            count = float(reference.count(default_collate(piece)))
            gradient = count * sketch(reference.gradient(piece)).nan_to_num()
            filled = sum(bool(reference.count(default_collate([row]))) for row in piece)
            columns.append(Column(rank, position, "loss", count, filled, math.nan, gradient))
    return columns


def _by_weights(sample: Sample) -> Finding | None:
    k = sum(column.rank == 0 for column in sample.columns)
    for of_means in (False, True) if k < K else ():
        short = with_fixed_k(K, k, of_means=of_means)
        if sample.fits(sample.weights_under(short)):
            return Finding(short.cause, short.explanation)
    return name_weighting(sample, lambda: None)


def _factor_on_the_balance_loss(
    reference: Reference, rows: list[Batch], window: Window, columns: list[Column], observed: Tensor
) -> float:
    """Against the mean of the micro-batches' own, if the rest was weighted rightly; else 0."""
    if not reference.balance_weight:
        return 0
    pieces = [[rows[number] for number in numbers] for rank in window for numbers in rank]
    try:
        balances = [sketch(reference.gradient(each, only_balance=True)) for each in pieces]
    except (AttributeError, TypeError):  # it adds that loss without returning it
        return 0
    left = observed.clone()
    for column, weight, balance in zip(columns, right_weights(columns), balances, strict=True):
        left -= weight * (column.gradient - column.count * balance)
    return multiple(left, sum(balances[1:], balances[0]) / len(balances), 0.05) or 0
