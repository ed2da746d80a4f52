"""What can be benchmarked, in words and without torch. run/worker/strategies.py has the code."""

from collections.abc import Callable
from dataclasses import dataclass

from accum_bench.results.schema import Piece

FULL_BATCH = "full_batch"
GRAD_CACHED = "grad_cached"
TUNED = "tuned"
TASKS = ("ppo", "ilql", "class_weights", "contrastive")  # built-in workloads with other losses

Layout = list[list[Piece]]  # each rank's micro-batches


@dataclass(frozen=True)
class Entry:
    does: str
    exact_when: str
    covers: Callable[[Layout], bool]
    takes_sync_each: bool = False

    @property
    def needs_equal_counts(self) -> bool:
        return self.covers in (_equal_counts, _equal_rows, _one_piece)


def _always(layout: Layout) -> bool:
    return True


def _never(layout: Layout) -> bool:
    return False


def _equal_counts(layout: Layout) -> bool:
    pieces = (piece.counts_by_row for rank in layout for piece in rank)
    totals = {tuple(map(sum, zip(*rows, strict=True))) for rows in pieces}
    return len(totals) == 1 and len(set(map(len, layout))) == 1


def _equal_rows(layout: Layout) -> bool:
    return len({counts for rank in layout for piece in rank for counts in piece.counts_by_row}) == 1


def _one_piece(layout: Layout) -> bool:
    return _equal_counts(layout) and all(len(rank) == 1 for rank in layout)


_EQUAL_COUNTS = "all micro-batches have the same number of targets"
_ADDS_UP = "the loss adds up over rows"

CATALOGUE = {
    "naive": Entry("each micro-batch's mean ÷ k, synced every time", _EQUAL_COUNTS, _equal_counts),
    "no_sync": Entry("the same, synced on the last micro-batch", _EQUAL_COUNTS, _equal_counts),
    "loss_scaled": Entry(
        "each mean × its share of the rows",
        "all rows have the same number of targets",
        _equal_rows,
        takes_sync_each=True,
    ),
    "token_normalized": Entry(
        "each sum ÷ the window's count of targets", _ADDS_UP, _always, takes_sync_each=True
    ),
    "fused": Entry(
        "token_normalized, adding weight gradients in place",
        _ADDS_UP,
        _always,
        takes_sync_each=True,
    ),
    TUNED: Entry(
        "fused, on pieces that are cut by tokens, with logits for targets only",
        _ADDS_UP,
        _always,
        takes_sync_each=True,
    ),
    GRAD_CACHED: Entry(
        "encodes twice, and takes the loss on the whole batch",
        "rows meet only in the loss",
        _always,
        takes_sync_each=True,
    ),
    "undivided": Entry(
        "the means summed and never divided", "k is 1 and the ranks' counts are equal", _one_piece
    ),
    FULL_BATCH: Entry("each rank's rows in one pass, with no accumulation", _ADDS_UP, _always),
}
_USERS_OWN = Entry("your own function", "accum-bench verify says so", _never)


def is_users_own(name: str) -> bool:
    """As file.py:function or module:function."""
    return ":" in name


def entry_of(strategy: str) -> Entry:
    return CATALOGUE.get(strategy, _USERS_OWN)


def takes(strategy: str, loss: str) -> bool:
    """Whether the strategy can be given a workload with this kind of loss."""
    return {TUNED: "causal_lm", GRAD_CACHED: "whole_batch"}.get(strategy, loss) == loss
