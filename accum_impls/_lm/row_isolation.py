"""Whether a model computes the same for a row in a pack as for that row alone.

Many do not, and say nothing: a state, a convolution or a cache carries one row into the next. A
tolerance would miss a weak leak, so other rows must have no influence at all.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from accum_impls._batches.packs import POSITIONS, Pack
from accum_impls._batches.trimming import MASK
from accum_impls._core.autocast import without_autocast
from accum_impls._core.parallel import input_device
from accum_impls._core.rope import length_dependent_ropes
from accum_impls._lm import opaque_loss, shortcuts, trial_passes
from accum_impls._lm.model_io import accepts, cache_switch
from accum_impls._lm.packed_inputs import Route, keeping_rows_apart, route_of
from accum_impls._lm.padding import Outcome, outcome_of
from accum_impls._lm.token_order import TokenOrder

_KNOWN = {"input_ids", POSITIONS, "labels", "shift_labels", "use_cache", "num_items_in_batch"}
_BEFORE, _OWN, _AFTER = 5, 8, 4  # the tokens of a trial's rows; their sum is a prime, as is 2 more
_OWN_ROW = slice(_BEFORE, _BEFORE + _OWN)
_LEAKS = "does not compute a row in a pack as it does that row alone"


@dataclass(frozen=True)
class Packability:
    obstacle: str | None
    route: Route = "mask"
    # What a row's positions count from after left padding, or None if that padding matters.
    counts_from: Literal["batch", "row"] | None = None
    head_widths: frozenset[int] = frozenset()

    def obstacle_to(self, pack: Pack) -> str | None:
        if self.obstacle is not None:
            return self.obstacle
        if unknown := sorted({*pack.fields, *pack.shared} - _KNOWN):
            return f"is given {unknown[0]}, which may mean something else in a pack"
        if self.counts_from is None and any(row.column for row in pack.rows):
            return "computes otherwise on a row without its left padding"
        # Flex attention finds the rows by their positions.
        if self.route == "bounds" and POSITIONS in pack.fields and not pack.counts_from_zero:
            return "may find a pack's rows by their position_ids, and these do not count from 0"
        return None

    def as_it_runs(self, pack: Pack) -> Pack:
        if self.counts_from == "row":
            return replace(pack, rows=[row._replace(column=0) for row in pack.rows])
        return pack


def packability_of(model: nn.Module) -> Packability:
    if (route := route_of(model)) is None:
        return Packability("has no attention that can be told where a pack's rows end")
    with ExitStack() as stack:
        if route != "bounds":  # for a tight comparison; FlashAttention needs its 16 bits
            stack.enter_context(without_autocast(input_device(model)))
        found = _Trials(model, route).packability()
    if found.obstacle is None and accepts(model, "labels"):
        inputs = sample_inputs(model)
        if not trial_passes.or_none(opaque_loss.is_plain, model, inputs):
            return Packability("has a loss that is not the plain mean over its next tokens")
    return found


def sample_inputs(model: nn.Module) -> dict[str, Any]:
    """The same on every rank, whatever its batches hold."""
    ids = _ids(model, 2 * _OWN, 0)
    return {"input_ids": ids, MASK: torch.ones_like(ids), "labels": ids} | cache_switch(model)


class _Trials:
    def __init__(self, model: nn.Module, route: Route) -> None:
        self._model, self._route, self._cache = model, route, cache_switch(model)
        self._head_widths: set[int] = set()
        tokens = _BEFORE + _OWN + _AFTER
        self._ids, other = _ids(model, tokens, 0), _ids(model, tokens, 1)
        self._is_other_row = torch.ones_like(other, dtype=torch.bool)
        self._is_other_row[:, _OWN_ROW] = False
        self._other_ids = other.where(self._is_other_row, self._ids)

    def packability(self) -> Packability:
        packed = self._packed(self._ids)
        if packed is None:
            return Packability("does not run on a pack")
        found = Packability(None, self._route, "batch", frozenset(self._head_widths))
        if packed.features.is_meta:  # there are no values to be right or wrong
            return found
        alone = outcome_of(self._model, {"input_ids": self._ids[:, _OWN_ROW]} | self._cache)
        if alone is None or not (packed.is_close_to(alone) and self._is_isolated()):
            return Packability(_LEAKS)
        if _are_equal(packed, self._packed(self._ids, step=2)):
            return Packability("does not follow its position_ids")
        if obstacle := self._use_of_the_whole_pack():
            return Packability(obstacle)
        return replace(found, counts_from=self._after_left_padding(packed))

    def _use_of_the_whole_pack(self) -> str | None:
        """In the model's own mode, since no values are compared."""
        factors = []
        for ids in (self._ids, _ids(self._model, self._ids.shape[1] + 2, 0)):
            with TokenOrder(ids.shape[1]) as order:
                outcome = self._packed(ids, tokens=slice(None), in_eval_mode=False)
            if outcome is None or order.reaches(outcome.features):
                return "numbers, shifts or counts tokens along the whole pack, and not by row"
            factors.append(order.factors)
        if factors[0] != factors[1]:
            return "scales by the length of the pack, as NEFTune does"
        return None

    def _is_isolated(self) -> bool:
        """NaN in the other rows also gets through a leak whose weights are still zero."""
        embedding = _embedding_of(self._model)
        with ExitStack() as hook:
            # A hook of the user's must not be handed NaN, and a model may turn it into a number.
            if embedding is not None and not shortcuts.observes_padding(self._model):
                hook.enter_context(embedding.register_forward_hook(self._with_nan))
            spoiled = self._packed(self._ids, tokens=slice(0, _BEFORE))
            if spoiled is None or not spoiled.features.isnan().all():
                hook.close()
            return _are_equal(*map(self._packed, (self._ids, self._other_ids)))

    def _after_left_padding(self, from_zero: Outcome) -> Literal["batch", "row"] | None:
        mask = {MASK: (~self._is_other_row).long()} | self._cache
        padded, other = (
            outcome_of(self._model, {"input_ids": ids} | mask, _OWN_ROW)
            for ids in (self._ids, self._other_ids)
        )
        # Only attention can see the padding by now, and then the difference is large.
        if padded is None or other is None or not other.is_close_to(padded):
            return None
        if self._route != "bounds":
            in_place = self._packed(self._ids, first=_BEFORE)
            if in_place is not None and in_place.gap_to(padded) <= from_zero.gap_to(padded):
                return "batch" if in_place.is_close_to(padded) else None
        is_relative = from_zero.is_close_to(padded) and not length_dependent_ropes(self._model)
        return "row" if is_relative else None

    def _packed(
        self,
        ids: Tensor,
        *,
        first: int = 0,
        step: int = 1,
        tokens: slice = _OWN_ROW,
        in_eval_mode: bool = True,
    ) -> Outcome | None:
        lengths = [_BEFORE, _OWN, ids.shape[1] - _BEFORE - _OWN]
        places = [*range(_BEFORE), *range(first, first + step * _OWN, step), *range(lengths[2])]
        inputs = {"input_ids": ids, POSITIONS: ids.new_tensor([places])} | self._cache

        def run() -> Outcome | None:
            with keeping_rows_apart(self._route, lengths, ids.device) as (further, rows):
                outcome = outcome_of(self._model, inputs | further, tokens, False, in_eval_mode)
            self._head_widths |= rows.head_widths
            return outcome

        return trial_passes.or_none(run)

    def _with_nan(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.masked_fill(self._is_other_row[..., None].to(output.device), torch.nan)


def _are_equal(first: Outcome | None, second: Outcome | None) -> bool:
    return first is not None and second is not None and first.features.equal(second.features)


def _embedding_of(model: nn.Module) -> nn.Embedding | None:
    find = getattr(model, "get_input_embeddings", None)
    named = trial_passes.or_none(find) if callable(find) else None
    modules = (named if isinstance(named, nn.Module) else model).modules()
    return next((each for each in modules if isinstance(each, nn.Embedding)), None)


def _ids(model: nn.Module, tokens: int, shift: int) -> Tensor:
    """From the middle of the vocabulary, since special tokens lie at its ends."""
    words = getattr(_embedding_of(model), "num_embeddings", 2)
    ids = words // 4 + (torch.arange(tokens, device=input_device(model)) + shift) % -(-words // 2)
    return ids[None]
