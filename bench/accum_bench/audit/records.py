"""The probe's records of one run, read back."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accum_bench.audit.request import Split
from accum_bench.audit.running import Finished
from accum_impls.verify.diagnosis.evidence import same

Rates = list[float | None]


@dataclass(frozen=True)
class Pass:
    """One backward pass on one rank. Its sketch is what it added there, before any sync."""

    forwards: list[dict[str, Any]]
    targets: list[dict[str, Tensor]]
    cross_entropies: list[dict[str, Any]]
    terms: int
    found_a_gradient: bool
    arrived: bool
    sketch: Tensor | None


@dataclass(frozen=True)
class Share:
    """One optimizer step on one rank. A gradient is a matrix with a sketch for each parameter."""

    optimizer: int
    number: int
    rank: int
    ranks: int
    names: list[str]
    sizes: list[int]
    weights: Tensor
    at_step: Tensor
    norm: float
    before_clipping: Tensor | None
    clips: list[dict[str, Any]]
    rewrites: int | None
    passes: list[Pass]
    rates: Rates
    pace: int  # the schedulers' steps since the optimizer's last
    outlook: Tensor  # the rates of the steps to come, in the last step's record
    late_noise: int  # a checksum of the rows' noise so far that the fingerprints cannot show

    @property
    def unclipped(self) -> Tensor:
        return self.at_step if self.before_clipping is None else self.before_clipping

    def rows_by_pass(self) -> list[list[int]]:
        """Those of the module that saw the most, since a batch may go through several."""
        totals = Counter[int]()
        for each in self.passes:
            for forward in each.forwards:
                totals[forward["model"]] += forward["rows"] or 0
        model = totals.most_common(1)[0][0] if totals else None
        return [
            [f["rows"] for f in reversed(each.forwards) if f["model"] == model and f["rows"]]
            for each in self.passes
        ]


@dataclass(frozen=True)
class Step:
    split: Split
    shares: list[Share]

    @property
    def first(self) -> Share:
        return self.shares[0]

    @property
    def passes(self) -> list[Pass]:
        return [each for share in self.shares for each in share.passes]

    @property
    def rows_by_rank(self) -> list[list[int]]:
        return [[rows for each in share.rows_by_pass() for rows in each] for share in self.shares]

    @property
    def rows(self) -> int:
        return sum(map(sum, self.rows_by_rank))

    @property
    def row_starts(self) -> list[float]:
        """A number from the start of each row, in the order in which the rows came."""
        return [x for each in self.passes for f in reversed(each.forwards) for x in f["starts"]]

    def summed_passes(self) -> Tensor | None:
        """The gradient if nothing but backward, and averaging over the ranks, had touched it."""
        sketches = [each.sketch for each in self.passes if each.sketch is not None]
        if not sketches or len(sketches) < len(self.passes):
            return None
        return torch.stack(sketches).double().sum(0) / len(self.shares)


@dataclass(frozen=True)
class Run:
    split: Split
    steps: dict[tuple[int, int], Step]  # by the step's number, then the optimizer's
    marks: set[str]

    @property
    def ranks(self) -> int:
        return next(iter(self.steps.values())).first.ranks


def whole(gradient: Tensor) -> Tensor:
    return gradient.double().sum(0)


def _in_order(shares: list[Share]) -> list[Share]:
    """What each rank clips before the sync is not the step's gradient yet."""
    shares = sorted(shares, key=lambda share: share.rank)
    first, *others = (whole(share.unclipped) for share in shares)
    if all(each.shape == first.shape and same(each, first, 1e-4) for each in others):
        return shares
    return [
        replace(share, before_clipping=None, clips=[c | {"after_passes": 0} for c in share.clips])
        for share in shares
    ]


def read_run(finished: Finished) -> Run:
    found: dict[tuple[int, int], list[Share]] = {}
    for path in finished.records.glob("*.pt"):
        record = torch.load(path, weights_only=True)
        share = Share(**record | {"passes": [Pass(**each) for each in record["passes"]]})
        found.setdefault((share.number, share.optimizer), []).append(share)
    steps = {
        key: Step(finished.split, _in_order(shares))
        for key, shares in sorted(found.items())
        if len(shares) == shares[0].ranks or key == (1, 0)
    }
    return Run(finished.split, steps, finished.marks)
