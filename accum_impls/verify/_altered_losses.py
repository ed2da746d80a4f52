"""Changes the objective so that it shows what this batch does not: a term's weight, or a clip."""

from dataclasses import replace
from typing import Any

from torch.nn.utils import get_total_norm

from accum_impls._objective import Objective
from accum_impls.verify._coverage import fixed_terms
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._examination import examine
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout
from accum_impls.verify._policy import NEGLIGIBLE
from accum_impls.verify._signatures import counts_in
from accum_impls.verify._subject import Subject
from accum_impls.verify._verdict import Verdict, verdict_of

# A clip is recognised only while it leaves something of the earlier micro-batches.
_FACTORS = (2**2, 2**4, 2**8, 2**12, 2**16, 2**20)


def of_idle_terms(subject: Subject, layout: Layout, given: Layout) -> Verdict | None:
    """None if every term has a gradient, or gets its right weight once it is given one."""
    norms = _norms_of_terms(subject, layout)
    idle = [term for term, norm in norms.items() if norm < NEGLIGIBLE * max(norms.values())]
    if not idle:
        return None
    live, original = max(norms, key=lambda term: norms[term]), subject.objective

    def loss(model: Any, batch: Any) -> Any:
        sums, counts = dict(original.loss(model, batch)), counts_in(original.count(batch))
        if live not in sums:
            return sums
        return sums | {t: sums.get(t, 0) + counts.get(t, 0) * sums[live] for t in idle}

    probed = replace(subject, objective=Objective(loss, original.count), reference=None)
    in_pieces = Layout(layout.micro_batches, layout.by_rank)  # the stand-in need not add up
    verdict = _examined(probed, in_pieces)
    if verdict is not None and verdict.verdict != "fail":
        return None
    what = f"The term {idle[0]!r} has no gradient on this batch, also at other weights"
    # Right code may add a constant term once, skip a metric, or share a factor with the reference.
    if (
        verdict is None
        or fixed_terms(subject, given) & set(idle)
        or verdict.cause in ("gradients_lost", "unexplained")
        or (verdict.cause == "wrong_scale" and subject.reference is not None)
    ):
        fix = "Check a batch or weights at which that term is active, or leave it out."
        return verdict_of(Finding("not_exercised", f"{what}, so it was not checked.", fix=fix))
    note = f"{what}. It was given a stand-in that has one, and the figures are from that."
    return replace(verdict, notes=(note,))


def of_a_larger_loss(subject: Subject, layout: Layout) -> Verdict | None:
    """A fail, if the gradient is clipped inside the window once it is large enough."""
    largest = _examined(subject.with_loss_times(_FACTORS[-1]), layout, with_diagnosis=False)
    if largest is not None and largest.cause == "hang":
        return replace(largest, notes=(f"That was with the loss × {_FACTORS[-1]:,}.",))
    for factor in _FACTORS if largest is not None and largest.verdict == "fail" else ():
        verdict = _examined(subject.with_loss_times(factor), layout)
        if verdict is not None and verdict.cause == "clipped_per_micro_batch":
            note = f"This batch stays below the limit. The figures are for its loss × {factor:,}."
            return replace(verdict, notes=(note,))
    return None


def _examined(subject: Subject, layout: Layout, *, with_diagnosis: bool = True) -> Verdict | None:
    try:
        return examine(subject, [layout], with_diagnosis=with_diagnosis, with_rounding=False)
    except UnusableError:  # a strategy may refuse such a loss
        return None


def _norms_of_terms(subject: Subject, layout: Layout) -> dict[str, float]:
    totals, norms = subject.counts(layout.micro_batches), {}
    if len(totals) == 1:
        return {}
    twin = subject.for_logic()
    for term in totals:
        alone = {name: (name == term) / total for name, total in totals.items()}
        result = twin.gradient([twin.weighted(piece, alone) for piece in layout.micro_batches])
        norms[term] = get_total_norm(result.gradient.values()).item()
        del result  # or it would stay through the next pass
    return subject.control.agree(norms)
