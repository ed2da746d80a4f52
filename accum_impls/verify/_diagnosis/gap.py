"""Why the micro-batches, even with the right weights, do not add up to the full batch."""

import math

from accum_impls.verify._diagnosis.coupling import coupling_layer
from accum_impls.verify._diagnosis.evidence import (
    Column,
    Seen,
    combine,
    least_squares,
    over,
    right_weights,
    same,
    table,
    totals_of,
)
from accum_impls.verify._diagnosis.parts import by_parts
from accum_impls.verify._diagnosis.repeated_rows import constant_in_a_sum, refuse_a_mean
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._faults import Finding
from accum_impls.verify._layout import Layout, rows_in
from accum_impls.verify._model.outside_tensors import is_outside
from accum_impls.verify._policy import judge_logic
from accum_impls.verify._sketch import sketch
from accum_impls.verify._subject import Twin
from accum_impls.verify._verdict import percent

_CONCENTRATED = 10  # one parameter's relative error ÷ the whole model's
_SAME_LOSS = "Make the two compute the same thing."


def name_gap(twin: Twin, seen: Seen, columns: list[Column]) -> Finding:
    subject, layout = twin.subject, seen.layout
    summed = combine(columns, right_weights(columns))
    gap = over((summed - seen.right).norm().item(), seen.right.norm().item()) or math.inf
    if judge_logic(gap, adds_up=False).verdict != "fail":
        return Finding(
            "poor_baseline",
            f"The micro-batches add up to the full batch only to {gap:.0e}: a step in the model "
            "does not run in float64, or rows interact very slightly.",
        )
    refuse_a_mean(twin, layout)
    if finding := _by_counts(twin, layout, columns):
        return finding
    tolerance = max(subject.noise, min(1e-5, gap / 100))
    if subject.reference is not None:
        if finding := _by_scale_of_terms(seen, columns, tolerance):
            return finding
        if same(summed, sketch(twin.summed_over(layout.parts).gradient), tolerance):
            loss = sum(w * c.loss for c, w in zip(columns, right_weights(columns), strict=True))
            return Finding(
                "unexplained",
                "The objective and the reference are different losses, even on the whole batch: "
                f"{loss:.6g} against {seen.loss:.6g}.",
                fix=_SAME_LOSS,
            )
    if finding := _by_shares(seen, columns, tolerance):
        return finding
    if constant := constant_in_a_sum(twin, layout):
        return Finding(
            "not_divided",
            f"A part of the loss, {constant:.3g}, does not depend on the rows, and so is added "
            "once for each micro-batch.",
            fix="Return it as a term of its own, with a count of 1 in every micro-batch.",
        )
    return by_parts(twin, seen, columns, tolerance) or _coupled(twin, seen, columns, gap, tolerance)


def _by_shares(seen: Seen, columns: list[Column], tolerance: float) -> Finding | None:
    """Whether the loss is a mean × a count that is not the one the mean was taken over."""
    due = least_squares([column.gradient for column in columns], seen.right)
    if due is None or not same(combine(columns, due), seen.right, tolerance):
        return None
    weights = table(columns, right_weights(columns), due)
    for term, total in totals_of(columns).items():
        shares = sum(each.due for each in weights if each.term == term)
        if total and not math.isclose(shares, 1, rel_tol=max(10 * tolerance, 1e-6)):
            return None
    off = [each.term for each in weights if not math.isclose(each.got, each.due, rel_tol=1e-6)]
    which = f"term {off[0]!r}" if off and len(totals_of(columns)) > 1 else "loss"
    explanation = f"The {which} is a mean × the count, and the mean is taken over another count."
    return Finding("miscounted_denominator", explanation, weights)


def _coupled(
    twin: Twin, seen: Seen, columns: list[Column], gap: float, tolerance: float
) -> Finding:
    comparison = seen.observation.comparison
    worst, error = next(iter(comparison.worst(10 * twin.subject.noise).items()), ("", 0))
    where = "No layer's output shows it, so look at the loss."
    if (layer := coupling_layer(twin, seen.layout.parts[0])) is not None:
        where = f"They first meet in {_describe(twin, layer)}."
    elif error > _CONCENTRATED * comparison.error and is_outside(worst):
        where = f"It is worst in the parameter {worst}."
    elif error > _CONCENTRATED * comparison.error:
        layer = worst.rpartition(".")[0]
        where = f"It is worst in {_describe(twin, layer)}, as with a router's balance loss."
    terms = " and ".join(map(repr, _coupled_terms(twin, seen.layout, columns, tolerance)))
    inside = f" in {terms}" if terms else ""
    explanation = (
        f"Rows interact{inside}, so that even the right weights are off by about {percent(gap)}."
    )
    return Finding("batch_coupled", f"{explanation} {where}", layer=layer)


def _coupled_terms(
    twin: Twin, layout: Layout, columns: list[Column], tolerance: float
) -> list[str]:
    """Those that do not add up, if the loss has several."""
    totals, right, found = twin.subject.counts(layout.parts), right_weights(columns), []
    for term in totals if len(totals) > 1 else ():
        alone = {name: over(name == term, total) for name, total in totals.items()}
        whole = twin.gradient([twin.weighted(part, alone) for part in layout.parts])
        weights = [w if c.term == term else 0 for c, w in zip(columns, right, strict=True)]
        if not same(combine(columns, weights), sketch(whole.gradient), tolerance):
            found.append(term)
    return found


def _describe(twin: Twin, layer: str) -> str:
    kind = type(twin.model.get_submodule(layer)).__name__
    return f"the layer {layer!r} ({kind})" if layer else f"the model's own forward ({kind})"


def _by_counts(twin: Twin, layout: Layout, columns: list[Column]) -> Finding | None:
    in_pieces, whole = totals_of(columns), twin.subject.counts(layout.parts)
    rows, piece_rows = (
        sum(rows_in(each) or 0 for each in batches)
        for batches in (layout.parts, layout.micro_batches)
    )
    for term, due in whole.items():
        got = in_pieces.get(term, 0.0)
        is_fixed = all(each.count == due for each in columns if each.term == term)
        if math.isclose(got, due, rel_tol=1e-6) or (is_fixed and piece_rows == rows):
            continue
        counted = f"The micro-batches' counts add up to {got:.6g}, and the batch's is {due:.6g}"
        if piece_rows == rows:
            return Finding("miscounted_denominator", f"{counted}, though the rows are as many.")
        cause, verb = ("gradients_lost", "drops") if piece_rows < rows else ("unexplained", "adds")
        return Finding(
            cause,
            f"{counted}: the split {verb} rows, leaving {piece_rows} for {rows}.",
            fix="Put every row in exactly one micro-batch, the remainder too.",
        )
    return None


def _by_scale_of_terms(seen: Seen, columns: list[Column], tolerance: float) -> Finding | None:
    """Whether the reference is the same sums over other denominators."""
    totals = totals_of(columns)
    sums = [combine(columns, [float(c.term == term) for c in columns]) for term in totals]
    fitted = least_squares(sums, seen.right)
    if fitted is None:
        return None
    due = [dict(zip(totals, fitted, strict=True))[column.term] for column in columns]
    if not same(combine(columns, due), seen.right, tolerance):
        return None
    for term, summed, weight in zip(totals, sums, fitted, strict=True):
        if summed.any() and abs(weight) * summed.norm() <= tolerance * seen.right.norm():
            explanation = f"The reference lacks the objective's term {term!r}."
            return Finding("unexplained", explanation, fix=_SAME_LOSS)
    differences = [
        f"{f'For {term!r} the' if len(totals) > 1 else 'The'} objective counts {total:.6g}, and "
        f"the reference divides by {1 / weight:.6g}."
        for (term, total), weight in zip(totals.items(), fitted, strict=True)
        if weight and not math.isclose(total * weight, 1, rel_tol=10 * tolerance)
    ]
    if all(math.isclose(weight, 1, rel_tol=10 * tolerance) for weight in fitted):
        raise UnusableError("The reference is a sum where the whole batch's mean is due.")
    weights = table(columns, right_weights(columns), due)
    return Finding("miscounted_denominator", " ".join(differences), weights)
