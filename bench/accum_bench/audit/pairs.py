"""The same optimizer step of both runs, side by side."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from accum_bench.audit.records import Step
from accum_bench.audit.samples import same_samples
from accum_impls.verify.comparison import Comparison, compare

# In fp32, correct scripts agree to about 2e-7, and counts that differ by 1% show as 8e-4.
TOLERANCE = 1e-4
TOLERANCE_IN_16_BITS = 0.1
# Of the whole gradient's norm, for a parameter whose own gradient is nearly zero.
FLOOR = 0.1


@dataclass(frozen=True)
class Pair:
    reference: Step
    accumulated: Step
    tolerance: float
    full_rows: int  # of the reference, in a step that is not an epoch's last
    optimizers: int

    @property
    def number(self) -> int:
        return self.reference.first.number

    @property
    def steps(self) -> tuple[Step, Step]:
        return self.reference, self.accumulated

    @property
    def label(self) -> str:
        which = f" of optimizer {self.reference.first.optimizer + 1}" * (self.optimizers > 1)
        return f"step {self.number}{which}"

    @property
    def is_short(self) -> bool:
        return 0 < self.reference.rows < self.full_rows

    @property
    def has_same_parameters(self) -> bool:
        return self.reference.first.sizes == self.accumulated.first.sizes

    @cached_property
    def same_samples(self) -> bool | None:
        return same_samples(self.reference, self.accumulated)

    @cached_property
    def gradients(self) -> tuple[Tensor, Tensor]:
        """Before clipping, unless only those at the step differ."""
        first, second = self.reference.first, self.accumulated.first
        at_step = first.at_step, second.at_step
        limits = [share.clips[-1]["limit"] if share.clips else 1 for share in (first, second)]
        # A script that clips a sum may raise its limit by what it is yet to divide by.
        for factor in (1, limits[0] / limits[1] if all(limits) else 1):
            if self.agrees(self._compare(first.unclipped, second.unclipped * factor)):
                is_right = self.agrees(self._compare(*at_step))
                return (first.unclipped, second.unclipped * factor) if is_right else at_step
        return first.unclipped, second.unclipped

    @cached_property
    def comparison(self) -> Comparison:
        return self._compare(*self.gradients)

    @property
    def error(self) -> float:
        return self.comparison.error if self.has_same_parameters else math.nan

    def agrees(self, comparison: Comparison) -> bool:
        within = comparison.is_within(self.tolerance, FLOOR * self.tolerance)
        return within and comparison.error <= self.tolerance

    def _compare(self, right: Tensor, observed: Tensor) -> Comparison:
        given = self.reference.first.names
        names = (
            given if len(set(given)) == len(given) else [f"{n} ({i})" for i, n in enumerate(given)]
        )
        return compare(
            dict(zip(names, observed, strict=True)), dict(zip(names, right, strict=True))
        )
