"""Random numbers that depend on a row's place in the step, and not on the batch that holds it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..position import key_of, place_of_call, position, rank_and_ranks
from ..settings import mark, settings

_draws_rows: dict[str, bool] = {}
_rows_drawn: Counter[tuple[str, int, bool]] = Counter()


def bits_for(kind: str, shape: Sequence[int], device: torch.device) -> Tensor | None:
    """62 random bits for each element, or None for a draw that is not one of a batch's rows."""
    place = f"{place_of_call()} {kind}"
    turn = 0
    if position.draws_in_scope is not None:  # the same line in each layer of a model
        turn = position.draws_in_scope[place]
        position.draws_in_scope[place] += 1
    rows = shape[0] if shape else None
    if not _draws_rows.setdefault(place, rows in settings().row_counts) or rows is None:
        if not position.in_forward or math.prod(shape) != 1:
            return None
        # LayerDrop and the like: one choice for the whole step.
        step = torch.tensor([position.steps], device=device)
        return _hashed(key_of(place, turn), step, ()).reshape(tuple(shape))
    mark("saw-draws")
    if position.running_pass is not None:  # checkpointing draws again, and gets other numbers
        position.note_draw()
    if position.collating is not None and len(position.collating) == rows:
        numbers = position.collating
    else:
        counter = (place, turn, torch.is_grad_enabled())
        numbers = _among_all_ranks(range(_rows_drawn[counter], _rows_drawn[counter] + rows))
        _rows_drawn[counter] += rows
    numbered = torch.tensor(numbers, dtype=torch.int64, device=device)
    bits = _hashed(key_of(place, turn), numbered, shape[1:])
    if position.is_past_inputs and torch.is_grad_enabled():
        position.late_noise += int((bits >> 40).sum())
    return bits


def uniform(bits: Tensor) -> Tensor:
    """Strictly between 0 and 1, also in fp32."""
    return ((bits >> 39).float() + 0.5) / 2**23


def _among_all_ranks(own_rows: range) -> list[int]:
    (rank, ranks), given = rank_and_ranks(), settings()
    if ranks == 1 or (given.across_ranks and len(own_rows) == given.batch):
        return list(own_rows)
    mark("saw-draws_on_ranks")
    order = given.row_order
    if order == "guess":
        order = "interleaved" if position.has_distributed_sampler else "in_turn"
    mark(f"order-{order}")
    in_a_step = given.micro_batch * given.accum_steps
    run = {"interleaved": 1, "in_turn": given.micro_batch, "contiguous": in_a_step}[order]
    return [(row // run * ranks + rank) * run + row % run for row in own_rows]


def _hashed(key: int, rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """By coordinates, so that padding a row to another width leaves its numbers as they were."""
    state = _mixed(rows + (key << 30))
    for size in sizes:
        state = _mixed(state[..., None] + torch.arange(1, size + 1, device=rows.device))
    return state & (2**62 - 1)


def _mixed(state: Tensor) -> Tensor:
    """SplitMix64's finaliser. The masks stand in for shifts without a sign."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return state
