"""What can be benchmarked, in words and without torch. worker/entrants.py has the code."""

from collections.abc import Callable
from dataclasses import dataclass

from accum_bench.schema import Piece

FULL_BATCH = "full_batch"
TUNED = "tuned"

Layout = list[list[Piece]]  # each rank's micro-batches


@dataclass(frozen=True)
class Entry:
    does: str
    exact_when: str
    covers: Callable[[Layout], bool]


def _always(layout: Layout) -> bool:
    return True


def _equal_counts(layout: Layout) -> bool:
    return len({sum(piece.targets_by_row) for rank in layout for piece in rank}) == 1


def _equal_rows(layout: Layout) -> bool:
    return len({count for rank in layout for piece in rank for count in piece.targets_by_row}) == 1


def _one_piece(layout: Layout) -> bool:
    return _equal_counts(layout) and all(len(rank) == 1 for rank in layout)


_EQUAL_COUNTS = "all micro-batches have the same number of targets"
_ADDS_UP = "the loss adds up over rows"

CATALOGUE = {
    "naive": Entry("each micro-batch's mean ÷ k, synced every time", _EQUAL_COUNTS, _equal_counts),
    "no_sync": Entry("the same, synced on the last micro-batch", _EQUAL_COUNTS, _equal_counts),
    "loss_scaled": Entry(
        "each mean × its share of the rows", "all rows have the same number of targets", _equal_rows
    ),
    "token_normalized": Entry("each sum ÷ the window's count of targets", _ADDS_UP, _always),
    "fused": Entry("token_normalized, adding weight gradients in place", _ADDS_UP, _always),
    TUNED: Entry(
        "fused, with rows grouped by length and logits for targets only", _ADDS_UP, _always
    ),
    "undivided": Entry(
        "the means summed and never divided", "k is 1 and the ranks' counts are equal", _one_piece
    ),
    FULL_BATCH: Entry("each rank's rows in one pass, with no accumulation", _ADDS_UP, _always),
}
