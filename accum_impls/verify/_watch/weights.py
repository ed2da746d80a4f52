"""Whether every item of a term got the same weight, and whether that is one over their count."""

import math
from collections.abc import Iterator
from itertools import combinations

from accum_impls.verify._diagnosis.evidence import over
from accum_impls.verify._diagnosis.fit import name_weighting
from accum_impls.verify._faults import Finding
from accum_impls.verify._watch.case import (
    OF_K,
    OWN_COUNT,
    Case,
    by_formula,
    is_divided_by,
    is_multiplied_by,
    is_whole,
    sample_of,
    table_of,
)
from accum_impls.verify._watch.miscounts import miscount_in
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.window import Part, Series

_MOST_CONSTANTS = 10
# The last needs real gradients, which the columns here are not.
_VAGUE = ("unexplained", "wrong_scale", "gradients_lost", "clipped_per_micro_batch")


def judge_weights(case: Case) -> Finding | float:
    """What is wrong or in doubt, or else the coefficient that the term rightly has."""
    series = case.series
    if series.term["form"] == "chained":
        scale = case.window.first["loss_scale"]
        if all(series.is_near(part.got * scale, 1) for part in series.parts):
            return 1.0
        return Finding(UNDECIDED, "It hands on a cached gradient, and with a factor.")
    if series.term["form"] == "sum" and not series.is_even:
        return _uneven(case)
    scales = _scales(case)
    if any(series.is_near(each, 1) for each in scales.values()):
        return _by_chance(case) or 1.0
    if series.is_near(case.scale, series.term["pieces"]) and not case.is_of_the_split(case.scale):
        return 1.0
    if not case.is_alone:
        for scale in scales.values():
            if (factors := _made_of(series, scale)) is not None:
                return _of_a_coefficient(case, factors) or scale
    return _of_a_factor(case)


def _scales(case: Case) -> dict[str, float]:
    """By each way of counting. A sum's rows may be its count, and a detector's boxes."""
    series, counts = case.series, dict(case.series.counts)
    if series.term["form"] == "sum" and not (series.term["is_mean"] or series.term["is_entropy"]):
        counts["rows"] = series.rows
        if not series.term["has_targets"]:
            counts |= {each.title: each.count for each in case.others if not each.term["is_mean"]}
    return {name: series.weight * count for name, count in counts.items() if count}


def _by_chance(case: Case) -> Finding | None:
    """A weight that is right only because another number equals k."""
    series, k = case.series, case.window.k
    if k > 1 and series.is_near(case.scale, k) and not is_divided_by(series, k):
        text = f"Its mean counts {k} times, which is k, and also the numbers in each of its rows."
        return Finding(UNDECIDED, text)
    is_apart = any(not is_multiplied_by(each, 1 / k) for each in case.others)
    if k > 1 and series.term["is_mean"] and is_multiplied_by(series, 1 / k) and is_apart:
        has_a_hook = not series.is_near(series.filled[0].got * series.filled[0].count * k, 1)
        if not (is_divided_by(series, k) or has_a_hook):
            text = f"It is multiplied by {1 / k:g}, which may be 1 ÷ k or a coefficient."
            return Finding(UNDECIDED, text)
    return None


def _made_of(series: Series, number: float) -> tuple[float, ...] | None:
    """The fewest of the constants that all its parts share whose product that is."""
    shared = [
        each
        for each in series.term["constants"]
        if all(any(series.is_near(each, c) for c in p.term["constants"]) for p in series.filled)
    ]
    learned = [_unwritten(part) for part in series.filled]
    shared = [*shared[:_MOST_CONSTANTS], *learned[:1] * series.is_near(min(learned), max(learned))]
    products = (some for size in range(len(shared) + 1) for some in combinations(shared, size))
    return next((each for each in products if series.is_near(math.prod(each), number)), None)


def _unwritten(part: Part) -> float:
    """The factor that is no constant, as a learned weight or a hook gives."""
    own = part.term["weight"] * (part.count if part.term["is_mean"] else 1)
    return over(own, math.prod(part.term["constants"]))


def _of_a_coefficient(case: Case, factors: tuple[float, ...]) -> Finding | None:
    """The term is divided by its count, and multiplied by these."""
    series, k = case.series, case.usual_k
    suspects = [each for each in factors if case.is_of_the_split(each)]
    terms = [each for each in case.window.series if each.term["form"] != "penalty"]
    if not suspects or series.is_near(sum(each.weight * each.count for each in terms), 1):
        return None
    divided = [each for each in suspects if is_divided_by(series, 1 / each)]
    if case.window.k < k and any(series.is_near(each, 1 / k) for each in divided):
        return by_formula(case, math.prod(factors) * k)
    for each in suspects:
        sharing = [one for one in terms if _has_the_factor(one, each)]
        if each in divided and series.is_near(1 / each, k) and 2 < k != len(sharing):
            return by_formula(case, math.prod(factors) * k)
        if each > 1 and any(is_multiplied_by(e, each) for e in case.others if e not in sharing):
            # The whole loss is multiplied to undo an average that only the other terms need undone.
            return by_formula(case, math.prod(factors) / each)
        if each in divided and series.is_near(1 / each, len(sharing)):
            continue  # an average of those terms
        if each > 1 or len(sharing) == len(terms) or (each in divided and each != 0.5):
            text = (
                f"It has a further factor of {each:g}, which may be meant or come from the split."
            )
            return Finding(UNDECIDED, text)
    return None


def _has_the_factor(series: Series, factor: float) -> bool:
    own = _made_of(series, series.weight * series.count) or ()
    return any(series.is_near(each, factor) for each in own)


def _of_a_factor(case: Case) -> Finding:
    """All items have one weight, which is not one over their count."""
    series, scale, k = case.series, case.scale, case.window.k
    if miscount := miscount_in(case):
        return miscount
    if not case.is_alone and len(series.parts) < len(case.window.micro_batches):
        text = f"Only {len(series.parts)} of the window's micro-batches have it, and their mean "
        return Finding(UNDECIDED, text + f"counts {scale:.4g} times.")
    is_a_sum = series.term["form"] == "sum" and not series.term["is_mean"]
    is_over_k = series.is_near(series.weight * case.window.ranks * k, 1) and is_divided_by(
        series, k
    )
    if is_a_sum and k > 1 and is_over_k and series.rows > len(series.parts):
        text = "It is a sum over the rows, and was divided by k as if it were a mean."
        return Finding("divided_twice", text, table_of(series, 1), fix=OWN_COUNT)
    is_plain = is_a_sum and series.is_near(series.weight * case.window.ranks, 1)
    for coefficient in () if is_plain else _coefficients(case):
        if (named := by_formula(case, coefficient)) and not _may_be_meant(case, coefficient):
            return named
    for name in () if is_plain or not is_a_sum else series.counts:
        is_meant = is_multiplied_by(series, series.weight * series.counts[name])
        own = (series.counts[name], series.filled[0].term["counts"][name])
        is_its_count = name.startswith("mask") or any(is_divided_by(series, e) for e in own)
        literals = [] if case.is_alone else series.term["literals"]
        for coefficient in (1, *literals) if is_its_count and not is_meant else ():
            if named := by_formula(case, coefficient, name):
                return named
    if not case.is_alone and k > 1 and _made_of(series, scale / k) is not None:
        text = f"Each micro-batch adds {scale / k:.4g} × its mean, so it counts {scale:.4g} times. "
        return Finding(UNDECIDED, text + "That is right only if this number was divided by k.")
    text = f"Its {series.count:.6g} items all have one weight, but their sum is divided by "
    text += (
        f"{over(1, series.weight):.6g}, which makes {scale:.4g} times their mean. One run cannot "
    )
    return Finding(UNDECIDED, text + "tell whether that factor is meant, or follows the split.")


def _coefficients(case: Case) -> Iterator[float]:
    """Those that are surely meant: none, the source's own numbers, or shares that add up to 1."""
    series, k = case.series, case.window.k
    yield 1.0
    if series.term["literals"] and not case.is_alone:
        yield from series.term["literals"]
    for whole in {k, k / case.usual_k, 1 / case.window.ranks} - {1} if case.others else ():
        scales = [each.weight * each.count / whole for each in (series, *case.others)]
        if series.is_near(sum(scales), 1) or (
            whole == k / case.usual_k and _made_of(series, scales[0])
        ):
            yield scales[0]


def _may_be_meant(case: Case, coefficient: float) -> bool:
    """As a temperature's square that equals k is, or a half."""
    series, factor, ranks = case.series, case.scale / coefficient, case.window.ranks
    is_halved = series.is_near(factor, 0.5) and is_divided_by(series, 2) > 1
    if is_halved and series.term["is_mean"] and not series.term["is_entropy"]:
        return case.window.k == case.usual_k
    is_for_the_ranks = series.is_near(factor, ranks) and is_multiplied_by(series, ranks) > 1
    return bool(is_multiplied_by(series, factor)) and not is_for_the_ranks


def _uneven(case: Case) -> Finding:
    series = case.series
    if not case.window.has_one_layout:
        return Finding(UNDECIDED, "Its weights differ, but so do the micro-batches' terms.")
    written = [_written_coefficient(series, part) for part in series.filled]
    left = [part.got / each for part, each in zip(series.filled, written, strict=True)]
    if series.is_near(min(left), max(left)) and not _is_weighted_by_counts(series, written):
        text = "Its coefficient changes from one micro-batch to the next. That is right only if it "
        return Finding(UNDECIDED, text + "belongs to their rows, and the full batch has it too.")
    shared = written[0] if series.is_near(min(written), max(written)) and not case.is_alone else 1
    exact = (by_formula(case, each, name) for name in series.counts for each in (shared, 1.0))
    # A row of k numbers makes a mean of means look undivided by another count.
    if named := min(filter(None, exact), key=lambda each: each.cause in OF_K, default=None):
        return named
    found = (
        name_weighting(sample_of(series, shared, name), lambda: None) for name in series.counts
    )
    if named := next((each for each in found if each and each.cause not in _VAGUE), None):
        return named
    own = [over(shared, part.got * case.window.ranks * case.window.k) for part in series.filled]
    if all(is_whole(series, each) for each in own) and not series.term["has_targets"]:
        text = "Each micro-batch was divided by a number of its own, and those were averaged."
        return Finding("mean_of_means", text, table_of(series, shared))
    cause, text = "unexplained", "Its items got the weights below, which follow no known pattern."
    if series.term["divisors"]:
        cause = "miscounted_denominator"
        text = "Each micro-batch was divided by a number of its own that is not its count."
    return Finding(cause, text, table_of(series, shared), fix=OWN_COUNT)


def _written_coefficient(series: Series, part: Part) -> float:
    return math.prod(part.term["constants"]) * math.prod(part.term["divisors"])


def _is_weighted_by_counts(series: Series, written: list[float]) -> bool:
    """A factor such as 1 ÷ count or rows ÷ all rows may be written as a product too."""
    pairs = list(zip(series.filled, written, strict=True))
    sizes = ([w * p.count for p, w in pairs], [over(w, p.rows) for p, w in pairs])
    return any(min(each) and series.is_near(min(each), max(each)) for each in sizes)
