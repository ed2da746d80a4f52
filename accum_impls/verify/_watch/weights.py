"""Whether every item of a term got the same weight, and whether that is one over their count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import torch

from accum_impls.verify._diagnosis.evidence import Column, combine, over, table
from accum_impls.verify._diagnosis.fit import Sample, name_weighting
from accum_impls.verify._diagnosis.formulas import EXACT, Weighting, with_fixed_k
from accum_impls.verify._faults import Finding, Weight
from accum_impls.verify._sketch import BUCKETS
from accum_impls.verify._watch.summation import UNDECIDED
from accum_impls.verify._watch.window import Part, Series, Window

_MOST_CONSTANTS = 10
_FARTHEST_COUNT = 50  # times the right one, or as many times less
_OF_K = ("not_divided", "divided_twice")
# The last needs real gradients, which the columns here are not.
_VAGUE = ("unexplained", "wrong_scale", "gradients_lost", "clipped_per_micro_batch")
_OWN_COUNT = "Divide each micro-batch's sum by the whole window's count of the items in that sum."


@dataclass(frozen=True)
class Case:
    """A term, and what else is known. `history` has the same term in other steps."""

    series: Series
    window: Window
    usual_k: int
    history: list[Series]

    @property
    def others(self) -> list[Series]:
        own = (each for each in self.window.series if each is not self.series)
        return [each for each in own if each.term["form"] != "penalty"]

    @property
    def is_alone(self) -> bool:
        return not self.others and self.series.term["form"] != "penalty"

    @property
    def scale(self) -> float:
        """What the term's mean over the window was multiplied by."""
        return self.series.weight * self.series.count

    def is_of_the_split(self, factor: float) -> bool:
        sizes = {self.window.k, self.usual_k, self.window.ranks} - {0, 1}
        return any(
            self.series.is_near(factor, size**power) for size in sizes for power in (1, -1, -2)
        )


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


def _is_divided_by(series: Series, number: float) -> int:
    return sum(series.is_near(each, number) for each in series.term["divisors"])


def _is_multiplied_by(series: Series, number: float) -> int:
    written = sum(series.is_near(each, number) for each in series.term["constants"])
    return written - _is_divided_by(series, 1 / number)


def _by_chance(case: Case) -> Finding | None:
    """A weight that is right only because another number equals k."""
    series, k = case.series, case.window.k
    if k > 1 and series.is_near(case.scale, k) and not _is_divided_by(series, k):
        text = f"Its mean counts {k} times, which is k, and also the numbers in each of its rows."
        return Finding(UNDECIDED, text)
    is_apart = any(not _is_multiplied_by(each, 1 / k) for each in case.others)
    if k > 1 and series.term["is_mean"] and _is_multiplied_by(series, 1 / k) and is_apart:
        has_a_hook = not series.is_near(series.filled[0].got * series.filled[0].count * k, 1)
        if not (_is_divided_by(series, k) or has_a_hook):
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
    divided = [each for each in suspects if _is_divided_by(series, 1 / each)]
    if case.window.k < k and any(series.is_near(each, 1 / k) for each in divided):
        return _by_formula(case, math.prod(factors) * k)
    for each in suspects:
        sharing = [one for one in terms if _has_the_factor(one, each)]
        if each in divided and series.is_near(1 / each, k) and 2 < k != len(sharing):
            return _by_formula(case, math.prod(factors) * k)
        if each > 1 and any(_is_multiplied_by(e, each) for e in case.others if e not in sharing):
            # The whole loss is multiplied to undo an average that only the other terms need undone.
            return _by_formula(case, math.prod(factors) / each)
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
    if miscount := _miscount(case):
        return miscount
    if not case.is_alone and len(series.parts) < len(case.window.micro_batches):
        text = f"Only {len(series.parts)} of the window's micro-batches have it, and their mean "
        return Finding(UNDECIDED, text + f"counts {scale:.4g} times.")
    is_a_sum = series.term["form"] == "sum" and not series.term["is_mean"]
    is_over_k = series.is_near(series.weight * case.window.ranks * k, 1) and _is_divided_by(
        series, k
    )
    if is_a_sum and k > 1 and is_over_k and series.rows > len(series.parts):
        text = "It is a sum over the rows, and was divided by k as if it were a mean."
        return Finding("divided_twice", text, _table(series, 1), fix=_OWN_COUNT)
    is_plain = is_a_sum and series.is_near(series.weight * case.window.ranks, 1)
    for coefficient in () if is_plain else _coefficients(case):
        if (named := _by_formula(case, coefficient)) and not _may_be_meant(case, coefficient):
            return named
    for name in () if is_plain or not is_a_sum else series.counts:
        is_meant = _is_multiplied_by(series, series.weight * series.counts[name])
        own = (series.counts[name], series.filled[0].term["counts"][name])
        is_its_count = name.startswith("mask") or any(_is_divided_by(series, e) for e in own)
        if is_its_count and not is_meant and (named := _by_formula(case, 1, name)):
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
    is_halved = series.is_near(factor, 0.5) and _is_divided_by(series, 2) > 1
    if is_halved and series.term["is_mean"] and not series.term["is_entropy"]:
        return case.window.k == case.usual_k
    is_for_the_ranks = series.is_near(factor, ranks) and _is_multiplied_by(series, ranks) > 1
    return bool(_is_multiplied_by(series, factor)) and not is_for_the_ranks


def _sample(series: Series, coefficient: float, name: str | None = None) -> Sample:
    """Only the weights are known, so any direction of its own will do for each part."""
    columns, parts = [], series.parts[:BUCKETS]
    for number, part in enumerate(parts):
        count = part.term["counts"].get(name or "", part.count)
        gradient = torch.zeros(BUCKETS, dtype=torch.float64, device="cpu")
        gradient[number] = count
        columns.append(Column(part.place[0], part.position, "loss", count, part.rows, 0, gradient))
    observed = combine(columns, _got(parts, columns, coefficient))
    return Sample(columns, observed, max(series.noise, series.term["noise"], 1e-5))


def _got(parts: list[Part], columns: list[Column], coefficient: float) -> list[float]:
    return [p.got / coefficient if c.count else 0.0 for p, c in zip(parts, columns, strict=False)]


def _table(series: Series, coefficient: float) -> tuple[Weight, ...]:
    columns = _sample(series, coefficient).columns
    return table(columns, _got(series.parts, columns, coefficient))


def _by_formula(case: Case, coefficient: float, name: str | None = None) -> Finding | None:
    series, k, ranks = case.series, case.window.k, case.window.ranks
    sample = _sample(series, coefficient, name)
    short = [with_fixed_k(case.usual_k, k, of_means=each) for each in (False, True)]
    fitting: list[Weighting] = [
        each
        for each in (*short * (k < case.usual_k), *EXACT)
        if (k > 1 or each.cause not in _OF_K) and sample.fits(sample.weights_under(each))
    ]
    if {"world_size_factor"} < {each.cause for each in fitting}:  # k equals the number of ranks
        is_large = case.scale > coefficient
        of_k = not _is_multiplied_by(series, ranks) if is_large else _is_divided_by(series, k) > 0
        fitting = [each for each in fitting if (each.cause != "world_size_factor") == of_k]
    if not fitting:
        return None
    best = fitting[0]
    return Finding(
        best.cause,
        best.explanation,
        table(sample.columns, sample.weights_under(best)),
        fix=best.fix,
    )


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
    exact = (_by_formula(case, each, name) for name in series.counts for each in (shared, 1.0))
    # A row of k numbers makes a mean of means look undivided by another count.
    if named := min(filter(None, exact), key=lambda each: each.cause in _OF_K, default=None):
        return named
    found = (name_weighting(_sample(series, shared, name), lambda: None) for name in series.counts)
    if named := next((each for each in found if each and each.cause not in _VAGUE), None):
        return named
    own = [over(shared, part.got * case.window.ranks * case.window.k) for part in series.filled]
    if all(_is_whole(series, each) for each in own) and not series.term["has_targets"]:
        text = "Each micro-batch was divided by a number of its own, and those were averaged."
        return Finding("mean_of_means", text, _table(series, shared))
    cause, text = "unexplained", "Its items got the weights below, which follow no known pattern."
    if series.term["divisors"]:
        cause = "miscounted_denominator"
        text = "Each micro-batch was divided by a number of its own that is not its count."
    return Finding(cause, text, _table(series, shared), fix=_OWN_COUNT)


def _written_coefficient(series: Series, part: Part) -> float:
    return math.prod(part.term["constants"]) * math.prod(part.term["divisors"])


def _is_weighted_by_counts(series: Series, written: list[float]) -> bool:
    """A factor such as 1 ÷ count or rows ÷ all rows may be written as a product too."""
    pairs = list(zip(series.filled, written, strict=True))
    sizes = ([w * p.count for p, w in pairs], [over(w, p.rows) for p, w in pairs])
    return any(min(each) and series.is_near(min(each), max(each)) for each in sizes)


def _is_whole(series: Series, number: float) -> bool:
    return math.isfinite(number) and round(number) > 1 and series.is_near(number, round(number))


def _denominator(series: Series) -> float:
    """The nearest to its count of those that it is divided by, since the rest is a coefficient."""
    whole = [e for e in (*series.term["divisors"], over(1, series.weight)) if _is_whole(series, e)]
    return min(whole, key=lambda each: abs(math.log(each / max(series.count, 1))), default=0.0)


def _miscount(case: Case) -> Finding | None:
    """A denominator that follows the data, and is not the count. A constant may be meant."""
    series, value = case.series, _denominator(case.series)
    term, counts = series.term, {name: n for name, n in series.counts.items() if n > 0}
    name = min(counts, key=lambda each: abs(math.log(counts[each] / (value or 1))), default="")
    name = name if name.startswith("count over") else next(iter(counts), "")
    count = counts.get(name, 1)
    if not (
        value and term["form"] == "sum" and 1 / _FARTHEST_COUNT < value / count < _FARTHEST_COUNT
    ):
        return None
    if series.is_near(value, count) or series.noise:
        return None
    text = f"The sum over {count:.6g} {'targets' if term['is_entropy'] else 'items'} is divided by "
    found = Finding(
        "miscounted_denominator", f"{text}{value:.6g}", _table(series, series.weight * value)
    )
    surplus = {
        series.rows: "one more for each row, as counting before the shift gives",
        -series.rows: "one less for each row, as shifting twice gives",
    }
    steps = [each for each in (series, *case.history) if each.is_even and _denominator(each)]
    is_a_coefficient = _is_whole(series, max(value / count, count / value))
    for extra, hint in surplus.items() if term["is_entropy"] and not is_a_coefficient else ():
        sign = 1 if extra > 0 else -1
        if all(e.is_near(_denominator(e), e.count + sign * e.rows) for e in steps):
            return replace(found, explanation=f"{found.explanation}: {hint}.")
    meant = (
        [1.0] * len(steps),
        [each.rows for each in steps],
        [each.counts.get(name, 0) for each in steps],
    )
    for values in ([_denominator(each) for each in steps], [1 / each.weight for each in steps]):
        for numbers in meant:
            ratios = [over(a, b) for a, b in zip(values, numbers, strict=True)]
            if not ratios or (min(ratios) and series.is_near(min(ratios), max(ratios))):
                return None
    if not term["has_targets"] or any(e.count % _denominator(e) == 0 for e in steps):
        return None
    text = f"{found.explanation}, which changes with the data but is not that count."
    return replace(found, explanation=text, fix=None if term["is_entropy"] else _OWN_COUNT)
