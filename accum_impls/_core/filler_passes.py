"""Passes that add nothing, for a rank that has fewer micro-batches than the others."""

from typing import Any

from accum_impls._containers import map_tensors
from accum_impls._core.parallel import Ranks


def require_equal_passes(micro_batches: list[Any], ranks: Ranks) -> None:
    """A filler would enter SyncBatchNorm's statistics, and a missing pass would hang the others."""
    most, negated_fewest = ranks.highest([len(micro_batches), -len(micro_batches)])
    if most != -negated_fewest:
        raise ValueError(
            f"The ranks have from {-negated_fewest} to {most} micro-batches, and SyncBatchNorm "
            "needs all of them in every pass. Give each rank the same number."
        )


def fillers_for(micro_batches: list[Any], ranks: Ranks) -> list[Any]:
    """One for each pass that another rank makes and this one would not."""
    if ranks.size == 1:
        return []
    most, is_any_empty = ranks.highest([len(micro_batches), not micro_batches])
    own = micro_batches[-1:]
    if ranks.is_sharded and is_any_empty:  # it has to run the model on something
        places: list[bool] = []
        map_tensors(lambda tensor: places.append(tensor.is_cpu), own)
        lent, places = max(ranks.gather((own, places)), key=lambda each: len(each[0]))
        was_on_cpu = iter(places)
        own = own or map_tensors(lambda t: t if next(was_on_cpu) else t.to(ranks.device), lent)
    return (own or [None]) * (most - len(micro_batches))
