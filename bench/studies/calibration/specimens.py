"""Strategies with one known fault each. Try one with

PYTHONPATH=bench accum-bench verify --strategy studies.calibration.specimens:averages_the_means
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from accum_impls import Objective
from studies.calibration.loops import (
    GROUP,
    Pieces,
    accumulate,
    count_of,
    in_a_buffer,
    over_ranks,
    ranks_of,
    right_weight,
    sum_of,
    syncing,
    times,
    with_gradients,
)

FULL_K = 8


def _means_over(divisor: float, model: Any, pieces: Pieces, objective: Objective) -> None:
    accumulate(model, pieces, objective, lambda p: 1 / (count_of(objective, p) or 1) / divisor)


def averages_the_means(model: Any, pieces: Pieces, objective: Objective) -> None:
    _means_over(len(pieces), model, pieces, objective)


def weights_by_rows(model: Any, pieces: Pieces, objective: Objective) -> None:
    rows = over_ranks(model, sum(len(piece["labels"]) for piece in pieces)) / ranks_of(model)
    accumulate(
        model, pieces, objective, lambda p: len(p["labels"]) / rows / (count_of(objective, p) or 1)
    )


def sums_the_means(model: Any, pieces: Pieces, objective: Objective) -> None:
    _means_over(1, model, pieces, objective)


def multiplies_by_k(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(len(pieces), model, pieces, objective)


def divides_by_k_as_well(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1 / len(pieces), model, pieces, objective)


def counts_its_own_rank(model: Any, pieces: Pieces, objective: Objective) -> None:
    own = sum(count_of(objective, piece) for piece in pieces) or 1
    accumulate(model, pieces, objective, lambda _: 1 / own)


def divides_after_the_sync(model: Any, pieces: Pieces, objective: Objective) -> None:
    accumulate(model, pieces, objective, lambda _: 1.0)
    for parameter in with_gradients(model):
        parameter.grad /= sum(count_of(objective, piece) for piece in pieces) or 1


def leaves_the_average(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1 / ranks_of(model), model, pieces, objective)


def undoes_the_average_twice(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(ranks_of(model), model, pieces, objective)


def counts_before_the_shift(model: Any, pieces: Pieces, objective: Objective) -> None:
    labels = over_ranks(model, sum((piece["labels"] != -100).sum() for piece in pieces))
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / max(labels, 1))


def counts_the_padding(model: Any, pieces: Pieces, objective: Objective) -> None:
    positions = over_ranks(model, sum(piece["labels"].numel() for piece in pieces))
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / positions)


def counts_the_rows(model: Any, pieces: Pieces, objective: Objective) -> None:
    rows = over_ranks(model, sum(len(piece["labels"]) for piece in pieces))
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / rows)


def _total(model: Any, pieces: Pieces, objective: Objective) -> Tensor:
    total = over_ranks(model, sum(count_of(objective, piece) for piece in pieces))
    return torch.tensor(total, dtype=torch.float64)


def clamps_the_count(model: Any, pieces: Pieces, objective: Objective) -> None:
    total = _total(model, pieces, objective).clamp(min=1).item()
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / total)


def clamps_each_count(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    accumulate(model, pieces, objective, lambda p: min(count_of(objective, p), 1) * weight)


def _counts_in(dtype: torch.dtype, model: Any, pieces: Pieces, objective: Objective) -> None:
    """Only a whole number, as a mask's sum is, so that class weights do not give it away."""
    total = _total(model, pieces, objective)
    count = (total.long().to(dtype) if total == total.round() else total).item()
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / (count or 1))


def counts_in_fp16(model: Any, pieces: Pieces, objective: Objective) -> None:
    _counts_in(torch.float16, model, pieces, objective)


def counts_in_int16(model: Any, pieces: Pieces, objective: Objective) -> None:
    _counts_in(torch.int16, model, pieces, objective)


def stops_after_one_group(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    accumulate(model, pieces[:GROUP], objective, lambda _: weight)


def sums_the_anchors_means(model: Any, pieces: Pieces, objective: Any) -> None:
    """For an objective with the terms "tokens" and "anchor"."""
    total = sum(objective.count(piece)["tokens"] for piece in pieces)
    for piece in pieces:
        sums, counts = objective.loss(model, piece), objective.count(piece)
        (sums["tokens"] / total + sums["anchor"] / counts["anchor"]).backward()


def divides_only_the_head(model: Any, pieces: Pieces, objective: Objective) -> None:
    accumulate(model, pieces, objective, lambda _: 1.0)
    for parameter in with_gradients(model.lm_head):
        parameter.grad *= right_weight(model, pieces, objective)


def leaves_a_loss_scale(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(128, model, pieces, objective)


def doubles(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(2, model, pieces, objective)


def is_a_thousandth_too_large(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1.001, model, pieces, objective)


def scales_for_a_full_window(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(len(pieces) / FULL_K, model, pieces, objective)


def divides_by_a_fixed_k(model: Any, pieces: Pieces, objective: Objective) -> None:
    _means_over(FULL_K, model, pieces, objective)


def clears_inside_the_window(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for piece in pieces:
        model.zero_grad()
        (sum_of(objective, model, piece) * weight).backward()


def drops_the_last(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1, model, pieces[:-1] or pieces, objective)


def never_resets_its_buffer(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1, model, pieces, objective)
    kept = vars(model).setdefault("kept_gradients", {})
    for parameter in with_gradients(model):
        kept[parameter] = parameter.grad + kept.get(parameter, 0)
        parameter.grad = kept[parameter].clone()


def syncs_after_forward(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for position, piece in enumerate(pieces, start=1):
        with syncing(model, False):
            loss = sum_of(objective, model, piece)
        with syncing(model, position == len(pieces)):
            (loss * weight).backward()


def syncs_on_the_first(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for position, piece in enumerate(pieces):
        with syncing(model, position == 0):
            (sum_of(objective, model, piece) * weight).backward()


def clips_every_time(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    accumulate(
        model,
        pieces,
        objective,
        lambda _: weight,
        lambda: clip_grad_norm_(model.parameters(), 0.02),
    )


def decays_every_time(model: Any, pieces: Pieces, objective: Objective) -> None:
    def decay() -> None:
        for parameter in model.parameters():
            parameter.data.mul_(0.99)

    weight = right_weight(model, pieces, objective)
    accumulate(model, pieces, objective, lambda _: weight, decay)


def divides_by_zero(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for piece in pieces:
        count = count_of(objective, piece)
        (sum_of(objective, model, piece) / count * (count * weight)).backward()


def accumulates_in_bf16(model: Any, pieces: Pieces, objective: Objective) -> None:
    in_a_buffer(torch.bfloat16, model, pieces, objective)


def accumulates_in_fp16(model: Any, pieces: Pieces, objective: Objective) -> None:
    in_a_buffer(torch.float16, model, pieces, objective)


def skips_empty_micro_batches(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for piece in pieces:
        if count_of(objective, piece):
            (sum_of(objective, model, piece) * weight).backward()


def logs_on_one_rank(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1, model, pieces, objective)
    if dist.get_rank() == 0:
        over_ranks(model, len(pieces))


def tilts_one_by_a_thousandth(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    accumulate(model, pieces, objective, lambda p: weight * (1.001 if p is pieces[0] else 1))


def halves_one_parameter(model: Any, pieces: Pieces, objective: Objective) -> None:
    times(1, model, pieces, objective)
    with_gradients(model)[0].grad /= 2
