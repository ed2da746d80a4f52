"""Names the cause of a wrong gradient from the evidence alone, knowing nothing of the strategy.

Each micro-batch's own gradient is projected at random onto 8,191 numbers, so memory does not grow
with k. An exact linear relation survives that, and lengths stay right to a few percent.

1. Those gradients are added up with the right weights. If that is not the full batch's gradient,
   the fault is in the split, the count or the model.
2. The observed gradient is compared with each known wrong weighting, for all terms and for each
   alone. A window with one more micro-batch tells a division by k from one by the number of ranks
   or by a constant. One with the same k and other rows shows a denominator that follows the data.
3. If none fits, least squares gives the weights, provided that the gradients are independent
   enough. Each term gets its own cause. Weights of zero mean lost gradients, and partial sums that
   all have one norm mean clipping.
4. Before rows are said to interact, each sum or mean inside a term gets a gradient of its own. If
   other weights for those give the full batch, the part that is a mean or is miscounted is named.
5. Further runs find what no weighting explains. One leaves out the parameters' hooks. One doubles
   the loss, which leaves a clipped gradient as it was. One looks for weights that move between
   micro-batches.

Rows interact in the first layer that mixes them, or else in one with ten times the model's error.
"""

import math
from dataclasses import replace
from functools import cache, partial

from accum_impls.verify._diagnosis.evidence import (
    Column,
    Seen,
    columns_of,
    combine,
    least_squares,
    multiple,
    over,
    right_weights,
    same,
    table,
    totals_of,
)
from accum_impls.verify._diagnosis.experiments import (
    CLIP_OUTSIDE,
    by_a_larger_loss,
    by_hooks,
    by_moving_state,
)
from accum_impls.verify._diagnosis.fit import Sample, name_weighting
from accum_impls.verify._diagnosis.formulas import PER_RANK, tallies_of
from accum_impls.verify._diagnosis.gap import name_gap
from accum_impls.verify._diagnosis.repeated_rows import refuse_a_mean
from accum_impls.verify._errors import StrategyRaisedError
from accum_impls.verify._faults import FIXES, Finding
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.outside_tensors import named
from accum_impls.verify._precision import FIRST_SCALE
from accum_impls.verify._session import Session
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Subject

# Loose enough for an epsilon in a denominator, and far below any real difference in weights.
_FITS = 1e-6


def diagnose(subject: Subject, windows: list[Seen]) -> Finding:
    seen = next(each for each in windows if not each.is_right)
    error = seen.observation.comparison.error
    tolerance = max(subject.noise, min(_FITS, error / 100))
    if finding := _stale(windows, tolerance) or by_hooks(subject, seen):
        return finding
    columns = subject.control.agree(columns_of(subject.for_logic(), seen.layout))
    finding = _name(subject, seen, columns, tolerance)
    if finding.cause in ("miscounted_denominator", "wrong_scale"):
        finding = by_a_larger_loss(subject, seen, tolerance) or finding
    if finding.cause == "clipped_per_micro_batch":
        finding = replace(finding, fix=CLIP_OUTSIDE)
    if finding.cause in ("unexplained", "batch_coupled"):
        finding = by_moving_state(subject, seen) or finding
    if finding.cause in ("unexplained", "not_synced"):
        finding = _only_outside(subject, seen, columns, tolerance) or finding
    if finding.cause == "unexplained" and subject.is_random:
        explanation = "The loss stays random with dropout off and a fixed seed."
        return Finding("randomness", explanation)
    if finding.cause == "unexplained" and subject.without_float64 and error < 0.1:
        doubt = " Without float64, a ReLU that rounds the other way could do that."
        return Finding("poor_baseline", finding.explanation + doubt)
    if subject.with_scaler and math.isclose(
        (seen.observation.comparison.scale or 0) * FIRST_SCALE, 1
    ):
        fix = "Call backward on scaler.scale(loss), and leave the gradients scaled."
        return replace(finding, explanation="The gradients lack the scaler's scale.", fix=fix)
    if seen is not windows[0] and seen.layout is windows[0].layout:
        later = " The same window was right the first time, so something is carried over."
        return replace(finding, explanation=finding.explanation + later)
    return finding


def _name(subject: Subject, seen: Seen, columns: list[Column], tolerance: float) -> Finding:
    sketches = seen.observation.sketches
    if not all(each.isfinite().all() for each in sketches):
        refuse_a_mean(subject.for_logic(), seen.layout)
        return _non_finite(columns)
    if not all(same(each, sketches[0], tolerance) for each in sketches):
        return _ranks_differ(seen, columns, tolerance)
    longer, other_rows = (
        cache(partial(_another_window, subject, seen.layout, columns, tolerance, dropped))
        for dropped in (0, 1)
    )
    sample = Sample(columns, sketches[0], tolerance)
    weighting = name_weighting(sample, longer, other_rows)
    if weighting and weighting.cause in ("mean_of_means", "miscounted_denominator", "wrong_scale"):
        weighting = _one_count_for_all(sample) or weighting
    right = right_weights(columns)
    if same(combine(columns, right), seen.right, subject.noise):
        return weighting or Finding("unexplained", "The whole is right, but a small part is not.")
    if weighting and subject.is_random:
        return weighting
    spread = sum(w * c.gradient.norm().item() for c, w in zip(columns, right, strict=True))
    if seen.right.norm() < 1e-6 * spread and not weighting:
        explanation = "The micro-batches' gradients cancel, and what is left of them is rounding."
        return Finding("poor_baseline", explanation, fix="Choose other weights or another batch.")
    gap = name_gap(subject.for_logic(), seen, columns)
    if subject.without_float64 and gap.cause == "batch_coupled":
        loss = sum(w * c.loss for c, w in zip(columns, right, strict=True))
        if gap.layer is None and math.isclose(loss, seen.loss, rel_tol=subject.noise):
            return weighting or Finding("unexplained", "The loss adds up, but not its gradient.")
    if weighting is None:
        return replace(gap, weights=gap.weights or table(columns, right))
    if gap.cause == "poor_baseline":
        return gap if seen.observation.comparison.error < 1e-4 else weighting
    # A wrong weight for one term can be mended whatever else that term does.
    leads = weighting.cause != "unexplained" and len(totals_of(columns)) > 1
    first, second = (weighting, gap) if leads else (gap, weighting)
    return Finding(
        first.cause,
        f"{first.explanation} There is a second fault ({second.cause}): {second.explanation}",
        weighting.weights,
        gap.layer,
        " For the second fault: ".join(each.fix or FIXES[each.cause] for each in (first, second)),
    )


def _one_count_for_all(sample: Sample) -> Finding | None:
    totals = totals_of(sample.columns)
    for term, total in totals.items():
        got = [over(1, total)] * len(sample.columns)
        others = [f"{name!r} counts {own:.6g}" for name, own in totals.items() if own != total]
        if total and others and sample.fits(got):
            return Finding(
                "miscounted_denominator",
                f"Every term was divided by the count of {term!r}, {total:.6g}, but "
                f"{' and '.join(others)}.",
                table(sample.columns, got),
                fix="Divide each term by its own count in the whole window.",
            )
    return None


def _only_outside(
    subject: Subject, seen: Seen, columns: list[Column], tolerance: float
) -> Finding | None:
    """A loop over the model's parameters passes the others by."""
    comparison, outside = seen.observation.comparison, named(subject.outside)
    errors, norms = comparison.distance.by_parameter, comparison.right_norms
    floor = subject.noise * comparison.distance.oracle_norm
    wrong = [name for name, error in errors.items() if not error <= _FITS * norms[name] + floor]
    if not wrong or not set(wrong) <= outside.keys():
        return None
    if not same(combine(columns, right_weights(columns)), seen.right, subject.noise):
        return None
    sketches, error = seen.observation.sketches, over(errors[wrong[0]], norms[wrong[0]])
    if not all(same(each, sketches[0], tolerance) for each in sketches):
        cause, what = "not_synced", "differs between the ranks"
    elif any(math.isclose(error, abs(n - 1), rel_tol=_FITS) for n in totals_of(columns).values()):
        cause, what = "not_divided", "was never divided by the count"
    else:
        cause, what = "unexplained", "is wrong"
    return Finding(
        cause,
        f"The model's own gradient is right, but that of a parameter outside the model {what}.",
        fix="Make that parameter a part of the model, to be scaled and synced with the rest.",
    )


def _stale(windows: list[Seen], tolerance: float) -> Finding | None:
    if len(windows) < 2 or windows[1].is_right:
        return None
    first, second = (each.observation.sketches[0] for each in windows[:2])
    if same(second, first, tolerance):
        return None  # the same window gave the same gradient, so nothing was carried over
    for earlier in (first, windows[0].right):
        factor = multiple(second - windows[1].right, earlier, tolerance)
        if factor is not None and factor > 0:
            explanation = (
                f"The gradient is the right one plus {factor:.3g} × the previous window's."
            )
            return Finding("stale_gradients", explanation)
    return None


def _non_finite(columns: list[Column]) -> Finding:
    broken = [column for column in columns if not column.gradient.isfinite().all()]
    empty = [column for column in broken or columns if column.count == 0]
    if not (suspects := empty or broken):
        return Finding("non_finite", "The gradient is not finite, though no micro-batch is empty.")
    on_rank = f" of rank {suspects[0].rank}" if any(column.rank for column in columns) else ""
    which = f"micro-batch {suspects[0].position + 1}{on_rank}"
    if not broken:
        return Finding("non_finite", f"The gradient is not finite, and {which} has no targets.")
    return Finding(
        "non_finite",
        f"The objective's own gradient is not finite on {which}"
        f"{', which has no targets' if empty else ''}.",
        fix="Let the loss be a plain sum, with no division by a count or a mask's sum.",
    )


def _ranks_differ(seen: Seen, columns: list[Column], tolerance: float) -> Finding:
    sketches, right = seen.observation.sketches, right_weights(columns)
    factors = [multiple(each, combine(columns, right), tolerance) or 0 for each in sketches]
    counts = {c.rank: t.rank_count for c, t in zip(columns, tallies_of(columns), strict=True)}
    products = [factor * counts[rank] for rank, factor in enumerate(factors)]
    if all(products) and math.isclose(min(products), max(products), rel_tol=tolerance):
        explanation = f"{PER_RANK.explanation} It did so after the sync, so the ranks also differ."
        return Finding(PER_RANK.cause, explanation, table(columns, [factors[0] * w for w in right]))
    apart = max(
        over((each - sketches[0]).norm().item(), seen.right.norm().item()) for each in sketches
    )
    got = least_squares([column.gradient for column in columns], sketches[0])
    explanation = f"The ranks end with different gradients, about {apart:.0%} apart."
    return Finding(
        "not_synced", explanation + (" The table is rank 0's." if got else ""), table(columns, got)
    )


def _another_window(
    subject: Subject, layout: Layout, columns: list[Column], tolerance: float, dropped: int
) -> Sample | None:
    """Runs the strategy again. Each rank drops its last few, and repeats its first at the end."""
    kept = [len(pieces) - dropped for pieces in layout.by_rank]
    by_rank = [[*pieces[:k], pieces[0]] for pieces, k in zip(layout.by_rank, kept, strict=True)]
    again = [replace(c, position=kept[c.rank]) for c in columns if c.position == 0]
    columns = [c for c in columns if c.position < kept[c.rank]]
    session = Session(subject.for_logic())
    try:
        gradient = session.accumulate(Layout([], by_rank))
    except StrategyRaisedError:
        return None
    observed = subject.control.agree(sketch(gradient) / session.loss_scale)
    return Sample([*columns, *again], observed, tolerance)
