"""Fixed cases that each bring out a kind of fault, and in which no two faults look alike."""

from dataclasses import replace
from itertools import cycle

from accum_impls.verify._cases.case import (
    MANY_MICRO_BATCHES,
    Case,
    Scope,
    Window,
    with_many_targets,
)
from accum_impls.verify._cases.losses import TWO_TERMS
from accum_impls.verify._cases.toy_model import Architecture

_TARGETS = (11, 2, 7, 1, 5, 13, 3, 8, 6, 1, 9)
_ROWS = (2, 1, 3, 2, 2)


def fixed_cases(scope: Scope) -> list[Case]:
    """The plainest comes first: empty targets and odd models would blur a wrong weighting."""
    ranks = scope.ranks
    # k = 7 is no usual number of ranks, fixed k or constant factor.
    first = Case((ragged([7] * ranks), ragged([3] * ranks, skip=5)), loss_factor=16)
    window = ragged([3] * ranks)
    one_empty = [_emptied(window, rank, [position]) for rank, position in ((0, 1), (ranks - 1, 2))]
    rank_empty = _emptied(window, 0, [0, 1, 2])
    all_empty = window
    for rank in range(ranks):
        all_empty = _emptied(all_empty, rank, [0, 1, 2])
    cases = [
        first,
        Case((window, ragged([1] * ranks)), loss="class_weights"),
        Case((ragged([MANY_MICRO_BATCHES] * ranks),)),
        with_many_targets(Case((_one_large(ranks),))),
        # First some micro-batches count less than 1, and then the whole window does.
        Case((window, _few_targets(ranks)), loss="small_class_weights"),
        Case((window,), Architecture(tied=True, frozen="blocks", unused_layer=True)),
        *(
            Case((emptied, window), loss=form)
            for emptied in dict.fromkeys([*one_empty, rank_empty, all_empty])
            for form in ("ignore_index", "multiplied_mask")
        ),
    ]
    if scope.precisions[0] != "fp16":  # which could not hold these gradients
        cases.append(Case(first.windows[:1], loss_factor=4096, left_padded=True))
    if scope.several_terms:
        cases.append(replace(first, loss=TWO_TERMS, loss_factor=1))
    if scope.uneven_ranks:
        cases.append(Case((ragged([3 + rank for rank in range(ranks)]),)))
    in_each_precision = [replace(first, precision=each) for each in scope.precisions[1:]]
    return [replace(case, precision=scope.precisions[0]) for case in cases] + in_each_precision


def well_conditioned(case: Case) -> Case:
    """The same k, empty micro-batches and kind of model, with counts that all differ."""
    windows: list[Window] = []
    for window in case.windows:
        fresh = ragged([len(rank) for rank in window], skip=len(windows))
        for rank, pieces in enumerate(window):
            empty = [i for i, piece in enumerate(pieces) if not any("t" in r[1:] for r in piece)]
            fresh = _emptied(fresh, rank, empty)
        windows.append(fresh)
    return replace(case, windows=tuple(windows))


def ragged(ks: list[int], skip: int = 0) -> Window:
    targets, sizes = cycle(_TARGETS[skip:] + _TARGETS[:skip]), cycle(_ROWS)
    return tuple(
        tuple(tuple("t" * (1 + next(targets)) for _ in range(next(sizes))) for _ in range(k))
        for k in ks
    )


def _one_large(ranks: int) -> Window:
    """More than half of the targets are in one micro-batch, so that int16 cannot count that."""
    small = (("t" * 12,), ("t" * 8,))
    return ((("t" * 12,) * 2 * ranks, *small), *[((".t",), *small)] * (ranks - 1))


def _few_targets(ranks: int) -> Window:
    """At most 12, whatever the number of ranks."""
    return tuple((("tt",), ("ttt",)) if rank < 4 else (("..",),) * 2 for rank in range(ranks))


def _emptied(window: Window, rank: int, positions: list[int]) -> Window:
    pieces = tuple(
        tuple("." * len(row) for row in piece) if position in positions else piece
        for position, piece in enumerate(window[rank])
    )
    return (*window[:rank], pieces, *window[rank + 1 :])
