"""What a split can show, and an uneven one for where the user's own hides a mean of means.

Rows move from the first micro-batch to the last, and only then is one micro-batch fewer tried. The
first cut is taken whose counts differ and whose mean loss stays the same. A term that is a mean,
with a fixed count, needs micro-batches of different sizes. If the counts follow the number of rows
although the rows are ragged, a cut is sought where they do not, also with the rows sorted by count.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from accum_impls._batches.rows import take_rows
from accum_impls.verify._diagnosis.evidence import columns_of, combine, least_squares, same
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Subject, Twin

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


def fixed_terms(subject: Subject, layout: Layout) -> set[str]:
    """Those whose count does not add up over rows, as a count of 1 in every micro-batch."""
    whole, in_pieces = subject.counts(layout.parts), subject.counts(layout.micro_batches)
    return {
        term
        for term, total in in_pieces.items()
        if not math.isclose(whole.get(term, 0), total, rel_tol=1e-6)
    }


def what_it_hides(subject: Subject, layout: Layout, means: set[str]) -> set[tuple[str, str]]:
    """Terms whose count is the same in all "micro-batches" or "ranks", but need not be.

    For those among `means`, the rows stand for the count.
    """
    groups = {"micro-batches": [[piece] for piece in layout.micro_batches]}
    if len(layout.by_rank) > 1 and len(layout.parts) == 1:
        groups["ranks"] = layout.by_rank
    terms = subject.counts(layout.micro_batches).keys() - (fixed_terms(subject, layout) - means)
    hidden = set()
    for name, members in groups.items():
        counts = [subject.counts(each) | dict.fromkeys(means, _rows(each)) for each in members]
        for term in terms:
            own = [each.get(term, 0) for each in counts]
            # A loop may skip a micro-batch without targets, and average the others.
            if _are_equal([count for count in own if count or name == "ranks"]):
                hidden.add((name, term))
    return hidden


def means_in(subject: Subject, layout: Layout) -> set[str]:
    """Terms with a fixed count that depend on the rows, as weight decay does not."""
    if not (fixed := fixed_terms(subject, layout)):
        return set()
    twin = subject.for_logic()
    with twin.running():
        sums = [{t: x.item() for t, x in twin.sums(each).items()} for each in layout.micro_batches]
    values = {term: [each.get(term, 0) for each in sums] for term in fixed}
    return subject.control.agree({t for t in fixed if not _are_equal(values[t], subject.noise)})


def counts_per_row(subject: Subject, layout: Layout) -> dict[str, float]:
    """For the terms that have the same in all micro-batches, where weights by rows are right."""
    pieces = [(subject.counts([each]), rows_in(each)) for each in layout.micro_batches]
    shares = {
        term: [counts.get(term, 0) / rows for counts, rows in pieces if rows]
        for term in subject.counts(layout.micro_batches).keys() - fixed_terms(subject, layout)
    }
    return {term: own[0] for term, own in shares.items() if _are_equal(own)}


def uneven(subject: Subject, layout: Layout, given: Layout, means: set[str]) -> Layout | None:
    """The rows of `given` cut elsewhere, with the full batch of `layout`.

    It shows a mean of means, and if it can a weighting by rows. A cut has to leave the loss as it
    is, which one through a pair or a group of rows does not, unless it shows a miscount.
    """
    hidden, by_rows = what_it_hides(subject, given, means), _ragged_terms(subject, given)
    if not hidden and not by_rows:
        return None
    twin, second_best, may_miscount = subject.for_logic(), None, True
    fixed = fixed_terms(subject, given)
    for by_rank in _other_cuts(subject, given, by_rows):
        other, recut = Layout(layout.parts, by_rank), Layout(given.parts, by_rank)
        try:
            if hidden & what_it_hides(subject, recut, means):
                continue
            shows_all = not by_rows & counts_per_row(subject, recut).keys()
            losses = [_mean_loss(twin, each.micro_batches, fixed) for each in (given, other)]
            if math.isclose(*losses, rel_tol=subject.noise, abs_tol=1e-14):
                if shows_all:
                    return other
                second_best = second_best or other
            elif may_miscount and fixed_terms(subject, recut) == fixed:
                may_miscount = False  # it costs a backward pass for each micro-batch
                if _other_weights_fit(twin, other):
                    return other
        except Exception:  # these rows may not make a batch
            continue
    return second_best if hidden else None


def _other_weights_fit(twin: Twin, layout: Layout) -> bool:
    """If they give the full batch's loss and gradient, the cut has parted no rows that interact."""
    columns, whole = columns_of(twin, layout), twin.summed_over(layout.parts)
    right, tolerance = sketch(whole.gradient), 100 * twin.subject.noise
    due = least_squares([column.gradient for column in columns], right)
    if due is None or twin.subject.without_float64 or twin.subject.is_random:
        return False
    loss = math.fsum(weight * column.loss for column, weight in zip(columns, due, strict=True))
    is_same_loss = math.isclose(loss, whole.loss, rel_tol=tolerance)
    return is_same_loss and same(combine(columns, due), right, tolerance)


def _ragged_terms(subject: Subject, layout: Layout) -> set[str]:
    """Those whose counts follow the number of rows in this split, though the rows differ."""
    if not (terms := counts_per_row(subject, layout)):
        return set()
    rows = [counts for part in layout.parts for counts in _counts_by_row(subject, part)]
    return {term for term in terms if rows and not _are_equal([r.get(term, 0) for r in rows])}


def _counts_by_row(subject: Subject, batch: Any) -> list[dict[str, float]]:
    try:
        return [subject.counts([take_rows(batch, [row])]) for row in range(rows_in(batch) or 0)]
    except Exception:  # one row may not make a batch
        return []


def _other_cuts(subject: Subject, given: Layout, ragged: set[str]) -> Iterator[list[list[Any]]]:
    """In the given order, and then with the rows sorted by their count."""
    ks = [len(pieces) for pieces in given.by_rank]
    # There are several parts if the ranks' shares could not be joined.
    shares = [[k] for k in ks] if len(given.parts) > 1 else [ks]
    yield from _cuts_of(given.parts, shares)
    for term in sorted(ragged):
        by_row = [[row.get(term, 0) for row in _counts_by_row(subject, p)] for p in given.parts]
        orders = [sorted(range(len(counts)), key=counts.__getitem__) for counts in by_row]
        if all(orders):
            yield from _cuts_of(list(map(take_rows, given.parts, orders)), shares)


def _cuts_of(batches: list[Any], shares: list[list[int]]) -> Iterator[list[list[Any]]]:
    choices = [_other_sizes(rows_in(b) or 0, ks) for b, ks in zip(batches, shares, strict=True)]
    for choice in zip(*choices, strict=False):
        pairs = zip(batches, choice, strict=True)
        yield [pieces for batch, sizes in pairs for pieces in _cut(batch, sizes)]


def _other_sizes(rows: int, ks: list[int]) -> Iterator[_Sizes]:
    """Rows move from the first micro-batch to the last. A loop may rely on k, so that goes last."""
    size = rows // sum(ks)
    for moved in dict.fromkeys([1, size // 2, size - 1, 0]):
        if 0 <= moved < size:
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


def _mean_loss(twin: Twin, pieces: list[Any], fixed: set[str]) -> float:
    """A term with a fixed count is weighted by rows, which is right for a mean and a constant."""
    weights = {term: 1 / total for term, total in twin.subject.counts(pieces).items()}
    losses, all_rows = [], _rows(pieces)
    with twin.running():
        for piece in pieces:
            share = len(pieces) * _rows([piece]) / all_rows
            own = weights | {term: share * weights[term] for term in fixed}
            losses.append(twin.weighted(piece, own)(twin.model).item())
    return math.fsum(losses)


def _rows(pieces: list[Any]) -> int:
    return sum(rows_in(each) or 1 for each in pieces)


def _are_equal(values: list[float], tolerance: float = 1e-4) -> bool:
    return bool(values) and math.isclose(min(values), max(values), rel_tol=tolerance)
