"""What a loss does when its rows are repeated. A sum over rows grows in proportion."""

import math
from typing import Any

import torch

from accum_impls._batches.rows import take_rows
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._subject import Twin

_Terms = dict[str, float]


def refuse_a_mean(twin: Twin, layout: Layout, *, has_failed: bool = True) -> None:
    pieces = _with_targets(twin, layout)
    if not pieces or not (runs := _repeated(twin, pieces[0], most=2)):
        return
    (once, counts), (twice, doubled) = runs
    for term, total in once.items():
        # A term may be the same for any rows and be counted once, as weight decay is.
        follows_rows = (has_failed and len(once) == 1) or doubled.get(term) != counts.get(term)
        stays = math.isclose(total, twice.get(term, 0), rel_tol=0.01)
        # A sum that cancels, as of whitened advantages, leaves rounding that may repeat.
        if follows_rows and stays and abs(total) > 10 * twin.subject.noise:
            which = "loss" if len(once) == 1 else f"term {term!r}"
            raise UnusableError(
                f"The objective's {which} is a mean where a sum is due: it stays the same when "
                'every row is doubled. Use reduction="sum", or multiply the mean by its count.'
            )


def constant_in_a_sum(twin: Twin, layout: Layout) -> float | None:
    """What a summed loss would be for no rows at all, if that is one number and not zero."""
    pieces, noise = _with_targets(twin, layout), 100 * twin.subject.noise
    found: list[_Terms] = []
    for piece in (pieces[0], pieces[-1]) if len(pieces) > 1 else ():
        if not (runs := _repeated(twin, piece, most=3)):
            return None
        (once, _), (twice, _), (thrice, _) = runs
        found.append(
            {
                term: 2 * total - twice[term]
                for term, total in once.items()
                if math.isclose(total + thrice[term], 2 * twice[term], rel_tol=noise)
                and noise * abs(total) < min(abs(2 * total - twice[term]), abs(twice[term] - total))
            }
        )
    for term, constant in found[0].items() if found else ():
        if math.isclose(constant, found[1].get(term, 0), rel_tol=1e-4):
            return constant
    return None


def _with_targets(twin: Twin, layout: Layout) -> list[Any]:
    return [each for each in layout.micro_batches if any(twin.subject.counts([each]).values())]


def _repeated(twin: Twin, piece: Any, most: int) -> list[tuple[_Terms, _Terms]]:
    """The sums and the counts with each row once, twice and so on."""
    if not (rows := rows_in(piece)):
        return []
    try:
        batches = [take_rows(piece, [*range(rows)] * times) for times in range(1, most + 1)]
        with twin.running(), torch.no_grad():
            sums = [{term: x.item() for term, x in twin.sums(each).items()} for each in batches]
        return list(zip(sums, (twin.subject.counts([each]) for each in batches), strict=True))
    except Exception:  # repeated rows may not make a batch
        return []
