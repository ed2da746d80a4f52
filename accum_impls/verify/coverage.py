"""What a split can show, and an uneven one for where the user's own hides a mean of means."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from accum_impls.batches import take_rows
from accum_impls.verify.faults import Finding
from accum_impls.verify.layout import Layout, rows_in
from accum_impls.verify.subject import Subject, Twin

_Sizes = list[list[int]]  # for each rank, the rows of its micro-batches


def nothing_to_check(subject: Subject, layout: Layout) -> Finding | None:
    totals = subject.counts(layout.micro_batches)
    if not any(totals.values()):
        explanation = "The batch has no targets, so all that was checked is a gradient of zero."
    elif empty := [term for term, total in totals.items() if not total]:
        explanation = (
            f"The batch has no targets for the term {empty[0]!r}, so that was not checked."
        )
    elif all(len(pieces) == 1 for pieces in layout.by_rank):
        where = " on each rank" if len(layout.by_rank) > 1 else ""
        explanation = f"There was one micro-batch{where}, so nothing was accumulated."
    else:
        return None
    return Finding("not_exercised", explanation)


def what_it_hides(subject: Subject, layout: Layout) -> set[tuple[str, str]]:
    """Terms whose count is the same in all "micro-batches" or "ranks", but need not be."""
    whole, in_pieces = subject.counts(layout.parts), subject.counts(layout.micro_batches)
    groups = {"micro-batches": [[piece] for piece in layout.micro_batches]}
    if len(layout.by_rank) > 1 and len(layout.parts) == 1:
        groups["ranks"] = layout.by_rank
    hidden = set()
    for name, members in groups.items():
        counts = [subject.counts(each) for each in members]
        for term, total in in_pieces.items():
            own = [each.get(term, 0) for each in counts]
            # A loop may skip a micro-batch without targets, and average the others.
            own = [count for count in own if count or name == "ranks"]
            is_fixed = not math.isclose(whole.get(term, 0), total, rel_tol=1e-6)
            if own and not is_fixed and math.isclose(min(own), max(own), rel_tol=1e-4):
                hidden.add((name, term))
    return hidden


def uneven(subject: Subject, layout: Layout, given: Layout) -> Layout | None:
    """The rows of `given` cut elsewhere, with the full batch of `layout`.

    A cut has to leave the loss as it is, which one through a pair or a group of rows does not.
    """
    hidden, twin = what_it_hides(subject, given), subject.for_logic()
    for by_rank in _other_cuts(given):
        try:
            if hidden & what_it_hides(subject, Layout(given.parts, by_rank)):
                continue
            other = Layout(layout.parts, by_rank)
            losses = [_mean_loss(twin, each.micro_batches) for each in (given, other)]
        except Exception:  # these rows may not make a batch
            continue
        if math.isclose(*losses, rel_tol=subject.noise, abs_tol=1e-14):
            return other
    return None


def has_equal_rows(subject: Subject, layout: Layout) -> bool:
    """Whether weights by rows would be right on this batch, and might not be on another."""
    shares = {
        round(count / rows, 9)
        for piece in layout.micro_batches
        if (rows := rows_in(piece))
        for count in subject.counts([piece]).values()
    }
    return len(shares) == 1 and shares != {1}


def _other_cuts(given: Layout) -> Iterator[list[list[Any]]]:
    ks = [len(pieces) for pieces in given.by_rank]
    sources = [(given.parts[0], ks)]
    if len(given.parts) > 1:  # the ranks' shares could not be joined
        sources = [(part, [k]) for part, k in zip(given.parts, ks, strict=True)]
    choices = [list(_other_sizes(rows_in(batch) or 0, own)) for batch, own in sources]
    for choice in zip(*choices, strict=False):
        pairs = zip(sources, choice, strict=True)
        yield [pieces for (batch, _), sizes in pairs for pieces in _cut(batch, sizes)]


def _other_sizes(rows: int, ks: list[int]) -> Iterator[_Sizes]:
    """Rows move from the first micro-batch to the last. A loop may rely on k, so that goes last."""
    size = rows // sum(ks)
    for moved in dict.fromkeys([1, size // 2, size - 1]):
        if 0 < moved < size:
            sizes = [[size] * k for k in ks]
            sizes[0][0] -= moved
            yield _with_the_rest(rows, sizes)
    if size and min(ks) > 1:
        yield _with_the_rest(rows, [[size] * (k - 1) for k in ks])


def _with_the_rest(rows: int, sizes: _Sizes) -> _Sizes:
    sizes[-1][-1] += rows - sum(map(sum, sizes))
    return sizes


def _cut(batch: Any, sizes: _Sizes) -> list[list[Any]]:
    bounds = pairwise(accumulate((size for rank in sizes for size in rank), initial=0))
    return [[take_rows(batch, slice(*next(bounds))) for _ in rank] for rank in sizes]


def _mean_loss(twin: Twin, pieces: list[Any]) -> float:
    weights = {term: 1 / total for term, total in twin.subject.counts(pieces).items()}
    with twin.running():
        return math.fsum(twin.weighted(piece, weights)(twin.model).item() for piece in pieces)
