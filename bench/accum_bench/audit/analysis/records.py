"""The probe's records of one run, read back."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from accum_bench.audit.options import Split
from accum_bench.audit.probe.settings import SUMMARY
from accum_bench.audit.runner import Finished
from accum_impls.bench_api import Reading, same

Rates = list[float | None]


@dataclass
class Term(Reading):
    name: str = ""  # of the script's variable that held it


@dataclass(frozen=True)
class Pass:
    """One backward pass on one rank. Its sketch is what it added there, before any sync."""

    forwards: list[dict[str, Any]]
    targets: list[dict[str, Tensor]]
    terms: list[Term]
    found_a_gradient: bool
    arrived: bool
    sketch: Tensor | None

    @property
    def sources(self) -> tuple[str, ...]:
        """They tell one loss of the script from another."""
        return tuple(term.source for term in self.terms)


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
    kinds: list[str]  # the optimizer's class and its bases
    unused_rows: int  # of forward passes that no gradient came back to
    weights_at_start: Tensor | None
    states: list[dict[str, Any]]  # at the window's start and at its step, or none
    late_noise: int  # a checksum of the rows' noise so far that the fingerprints cannot show
    skipped_steps: int  # of a shortened epoch
    dropped: Sequence[Pass] = ()  # of an epoch's last micro-batches
    cleared: Sequence[Pass] = ()  # of another optimizer's loss
    rate_factor: float = 1  # that was moved from SGD's rate into the gradient

    @property
    def surviving(self) -> list[Pass]:
        """The passes since the gradient was last cleared."""
        starts = (i for i, each in enumerate(self.passes) if not each.found_a_gradient)
        return self.passes[max(starts, default=0) :]

    @property
    def real_number(self) -> int:
        return self.number + self.skipped_steps

    @property
    def unclipped(self) -> Tensor:
        """What the step would have got without its clipping."""
        if self.before_clipping is None:
            return self.at_step
        return self.before_clipping * self._factor_after_clipping

    @property
    def clip_limit(self) -> float | None:
        """On the scale of the step's gradient."""
        if self.before_clipping is None:
            return None
        return self.clips[-1]["limit"] * self._factor_after_clipping

    @property
    def _factor_after_clipping(self) -> float:
        left = self.clips[-1]["norm"]
        return self.norm / left if 0 < left < math.inf else 1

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
    def forwards(self) -> list[dict[str, Any]]:
        return [forward for each in self.passes for forward in reversed(each.forwards)]

    @property
    def row_starts(self) -> list[float]:
        """A number from the start of each row, in the order in which the rows came."""
        return [start for forward in self.forwards for start in forward["starts"]]

    def summed_passes(self) -> Tensor | None:
        """The gradient if nothing but backward, and averaging over the ranks, had touched it."""
        sketches = [each.sketch for each in self.passes if each.sketch is not None]
        if not sketches or len(sketches) < len(self.passes):
            return None
        return torch.stack(sketches).double().sum(0) / len(self.shares)


@dataclass(frozen=True)
class Epoch:
    """What is known of the first epoch. `pace` is the loader's batches in a step."""

    rows: int | None = None
    loader: str = ""
    batches: int | None = None
    pace: int = 1
    step_s: float = math.inf

    def steps(self, batch: int) -> int:
        """Counting a short last one. It is 0 if that is not known."""
        return math.ceil(self.batches / self.pace if self.batches else (self.rows or 0) / batch)

    def has_a_remainder(self, batch: int) -> bool:
        return bool((self.batches or 0) % self.pace or (self.rows or 0) % batch)


@dataclass(frozen=True)
class Run:
    split: Split
    steps: dict[tuple[int, int], Step]  # by the step's number, then the optimizer's
    marks: set[str]
    steps_made: int  # by the first optimizer, also those without a record
    curves: dict[int, dict[str, Tensor]]  # an optimizer's settings, by step and group
    epoch: Epoch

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


def _without_dropped_passes(share: Share, first: Share) -> Share:
    """Micro-batches that were left at an epoch's end, and cleared before a whole new window."""
    start = len(share.passes) - len(first.passes)
    if start > 0 and not share.passes[start].found_a_gradient and len(first.passes) > 1:
        return replace(share, passes=share.passes[start:], dropped=share.passes[:start])
    return share


def _share(record: dict[str, Any]) -> Share:
    passes = [
        Pass(**each | {"terms": [Term(**term) for term in each["terms"]]})
        for each in record["passes"]
    ]
    return replace(Share(**record), passes=passes)


def _without_other_losses(share: Share) -> Share:
    """A generator's loss reaches the discriminator too, which is cleared before its own."""
    own = {each.sources for each in share.surviving}
    return replace(
        share,
        passes=[each for each in share.passes if each.sources in own],
        cleared=[each for each in share.passes if each.sources not in own],
    )


def read_run(finished: Finished) -> Run:
    shares = [_share(torch.load(path, weights_only=True)) for path in finished.records.glob("*.pt")]
    if any(each.optimizer for each in shares):
        shares = list(map(_without_other_losses, shares))
    firsts = {(each.optimizer, each.rank): each for each in shares if each.number == 1}
    found: dict[tuple[int, int], list[Share]] = {}
    for share in shares:
        kept = _without_dropped_passes(share, firsts[share.optimizer, share.rank])
        found.setdefault((share.number, share.optimizer), []).append(kept)
    steps = {
        key: Step(finished.split, _in_order(shares))
        for key, shares in sorted(found.items())
        if len(shares) == shares[0].ranks or key == (1, 0)
    }
    path = finished.records / SUMMARY  # a script that is killed leaves none
    summary = torch.load(path, weights_only=True) if path.exists() else {}
    made = max(summary.get("steps", 0), *(number for number, optimizer in steps if not optimizer))
    epoch = Epoch(**summary.get("epoch", {}))
    return Run(finished.split, steps, finished.marks, made, summary.get("curves", {}), epoch)
