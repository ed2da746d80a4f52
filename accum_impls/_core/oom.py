"""Running a window again in smaller pieces when memory runs out."""

import dataclasses
import gc
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from accum_impls._batches.packing import rows_of, split_rows
from accum_impls._core.deferred_sync import deferring_sync
from accum_impls._core.model_state import ModelState, RandomState
from accum_impls._core.parallel import Ranks
from accum_impls._core.trained_tensors import Trained, add_back
from accum_impls._core.window import as_list
from accum_impls._objective import Objective, WholeBatchObjective

# On a CPU it is a plain RuntimeError or an abort, so the text has to tell.
OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED"
    r"|could not create a primitive(?! descriptor)",
    re.IGNORECASE,
)
_FITS, _TOO_LARGE, _ONE_ROW_TOO_LARGE = range(3)


class _AnotherRankFailedError(Exception):
    pass


class _Backoff:
    def __init__(self, strategy: Callable[..., Any]) -> None:
        self._strategy = strategy
        self.rows: int | None = None

    def __call__(
        self, model: nn.Module, micro_batches: Iterable[Any], objective: Any, **options: Any
    ) -> Any:
        given = as_list(micro_batches)
        kept, trained = (RandomState(), ModelState(model)), Trained(model)
        objective, earlier = _followed(objective, trained), trained.earlier_gradients()
        while True:
            pieces = [piece for batch in given for piece in self._cut(batch)]
            outcome, result = self._attempt(model, pieces, objective, options)
            if outcome == _FITS:
                return result
            trained.clear_gradients()
            add_back(earlier)
            for state in kept:
                state.restore()
            gc.collect()  # the failed pass's graph can sit in a cycle with its traceback
            torch.clear_autocast_cache()
            torch.cuda.empty_cache()
            if outcome == _ONE_ROW_TOO_LARGE:
                raise torch.OutOfMemoryError(
                    "A single row does not fit in memory, so no smaller micro-batch can help. "
                    "Shorten the rows, or use activation checkpointing, a lower precision or FSDP2."
                )

    def _cut(self, batch: Any) -> list[Any]:
        return (
            [batch]
            if self.rows is None or rows_of(batch) <= self.rows
            else split_rows(batch, self.rows)
        )

    def _attempt(
        self, model: nn.Module, pieces: list[Any], objective: Any, options: dict[str, Any]
    ) -> tuple[int, Any]:
        """The worst outcome on any rank. They vote before the sync, so none is left waiting."""
        with deferring_sync(_vote_for_going_on) as deferral:
            try:
                return _FITS, self._strategy(model, pieces, objective, **options)
            except _AnotherRankFailedError as error:
                return error.args[0], None
            except (RuntimeError, MemoryError) as error:
                is_oom = isinstance(error, torch.OutOfMemoryError | MemoryError)
                if not (is_oom or OUT_OF_MEMORY.search(str(error))):
                    raise
                if deferral.ranks is None:
                    _require_a_single_rank(Ranks(model, options.get("group")), error)
        largest = max(map(rows_of, pieces), default=1)
        outcome = _TOO_LARGE if largest > 1 else _ONE_ROW_TOO_LARGE
        if largest > 1:
            self.rows = -(-largest // 2)
            warnings.warn(
                f"Out of memory with {largest} rows in a micro-batch. The window starts again on "
                f"the same rows, {self.rows} at a time, and later ones keep that size.",
                stacklevel=3,
            )
        return (deferral.ranks.highest([outcome])[0] if deferral.ranks else outcome), None


def with_oom_backoff(strategy: Callable[..., Any]) -> _Backoff:
    """Wraps a strategy so that it halves its micro-batches and starts again when memory runs out.

    Args:
        strategy: Any strategy, such as `token_normalized`.

    Returns:
        A strategy with the same arguments. Make it once, since it remembers the size that fits.
        Its `.rows` is that size, or None while everything has fitted.

    Raises:
        torch.OutOfMemoryError: From the returned strategy, if a single row does not fit, or where
            starting again is unsafe, as under FSDP2.
    """
    return _Backoff(strategy)


def _followed(objective: Any, trained: Trained) -> Any:
    """So that a failed attempt is also cleared from the parameters that live in the loss."""
    if not isinstance(objective, Objective | WholeBatchObjective):
        return objective
    names = ("loss",) if isinstance(objective, Objective) else ("encode", "loss")
    functions: dict[str, Any] = {
        name: trained.following(getattr(objective, name)) for name in names
    }
    return dataclasses.replace(objective, **functions)


def _vote_for_going_on(ranks: Ranks | None) -> None:
    if ranks is not None and ranks.size > 1 and (worst := ranks.highest([_FITS])[0]):
        raise _AnotherRankFailedError(worst)


def _require_a_single_rank(ranks: Ranks, error: BaseException) -> None:
    if ranks.size > 1 or ranks.has_fsdp2:
        raise torch.OutOfMemoryError(
            "Out of memory where the window cannot safely start again: under FSDP2 or "
            "SyncBatchNorm, during the sync, or in a strategy that is not built in on several "
            "ranks. Start with smaller micro-batches; under FSDP2, sync_each=True saves memory too."
        ) from error
