"""The same term of the loss in both runs."""

from dataclasses import dataclass, replace

from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.terms import Part, Series, is_near, series_of

_VALUES_AGREE = 1e-4


@dataclass(frozen=True)
class Match:
    """One term in both runs."""

    reference: Series
    accumulated: Series
    is_alone: bool

    @property
    def is_additive(self) -> bool:
        """Whether the micro-batches' sums add up to the reference's, so that no rows interact."""
        parts, whole = self.accumulated.parts, self.reference.total
        if whole is None or (total := self.accumulated.total) is None:
            return False
        return abs(total - whole) < _VALUES_AGREE * sum(abs(part.total or 0) for part in parts)

    @property
    def is_silent(self) -> bool:
        return not any(part.total != 0 for part in (*self.reference.parts, *self.accumulated.parts))

    @property
    def is_penalty(self) -> bool:
        return self.reference.term.is_penalty and self.accumulated.term.is_penalty

    def counts_that_add_up(self) -> list[int]:
        both = zip(self.reference.counts, self.accumulated.counts, strict=False)
        return [index for index, (due, got) in enumerate(both) if due and is_near(due, got)]


def matches_of(pair: Pair) -> list[Match]:
    reference, accumulated = (series_of(step, pair.layout) for step in pair.steps)
    if reference is None or accumulated is None or len(reference) != len(accumulated):
        return []
    both = zip(reference, accumulated, strict=True)
    matches = [
        Match(*each, len(reference) == 1) for each in both if each[0].parts and each[1].parts
    ]
    return [_as_means_of_rows(each) or _without_mask_scales(each) or each for each in matches]


def _as_means_of_rows(match: Match) -> Match | None:
    """For a term whose mean over the rows was taken further down, as in x.mean(0).sum()."""
    if match.is_penalty or match.is_additive or match.counts_that_add_up():
        return None
    reference, accumulated = (
        Series(
            [
                replace(p, total=(p.total or 0) * p.rows, counts=[p.rows], got=p.got / p.rows)
                for p in series.parts
            ]
        )
        for series in (match.reference, match.accumulated)
    )
    other = replace(match, reference=reference, accumulated=accumulated)
    return other if other.is_additive else None


def _without_mask_scales(match: Match) -> Match | None:
    """For a division inside the weights, as in (items * (mask / mask.sum())).sum()."""
    if match.is_penalty or match.is_additive or match.accumulated.total is None:
        return None

    def unscaled(part: Part) -> Part:
        scale, term = part.term.mask_scale, part.term
        term = replace(term, constants=[*term.constants, scale])
        counts = [1 / scale, part.counts[-1], *part.counts]  # the last is its items that are not 0
        total = (part.total or 0) / scale
        return replace(part, term=term, total=total, counts=counts, got=part.got * scale)

    theirs, ours = (Series([*map(unscaled, e.parts)]) for e in (match.reference, match.accumulated))
    other = Match(theirs, ours, match.is_alone)
    return other if other.is_additive else None


def titles_of(matches: list[Match]) -> str:
    titles = dict.fromkeys(f"the term {each.accumulated.title}" for each in matches)
    return " and ".join(titles)
