"""Adding up named terms over the ranks, which need not all have the same ones."""

import torch

from accum_impls._core.parallel import Ranks
from accum_impls._core.terms import ONLY_TERM, Terms


class Totals:
    """One collective a call. Named terms take a gather more, once, for which the host waits."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] | None = None

    def __call__(self, *many: Terms) -> list[Terms]:
        """The last are the counts, which name the terms."""
        ranks = self._ranks
        if ranks.size == 1:
            return list(many)
        zero = torch.zeros((), dtype=torch.float64, device=ranks.device)
        if self._names is None:
            own = list(many[-1])
            is_lone = any(name is ONLY_TERM for name in own)
            kinds = zero + is_lone, zero + any(name is not ONLY_TERM for name in own)
            values = [terms.get(ONLY_TERM, zero) for terms in many]
            *totals, lone, named = ranks.sum(torch.stack([*values, *kinds]))
            # A rank with a lone value leaves the check to those with names, and so never waits.
            if (is_lone and not zero.is_cpu) or not named:
                self._names = [ONLY_TERM]
                return [{ONLY_TERM: total} for total in totals]
            if lone:
                raise ValueError(
                    "The objective's count is a single value for some micro-batches and named "
                    "terms for others. Return a dict for all."
                )
            self._names = sorted({name for names in ranks.gather(own) for name in names})
        rows = [torch.stack([terms.get(name, zero) for name in self._names]) for terms in many]
        return [dict(zip(self._names, row, strict=True)) for row in ranks.sum(torch.stack(rows))]
