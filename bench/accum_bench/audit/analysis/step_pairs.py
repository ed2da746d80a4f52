"""The same optimizer step of both runs, side by side."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from accum_bench.audit.analysis.records import Step
from accum_bench.audit.analysis.samples import same_samples, same_targets
from accum_impls.bench_api import Comparison, Precision, compare, noise_in, tolerance_between_runs

# Within this no cause can be named in fp32. The policy says whether float64 has to look further.
TOLERANCE = noise_in("fp32")


@dataclass(frozen=True)
class Pair:
    reference: Step
    accumulated: Step
    precision: Precision
    full_rows: int  # of the reference, in a step that is not an epoch's last
    optimizers: int
    model: Step  # a step of the reference that has those rows

    @property
    def number(self) -> int:
        return self.reference.first.number

    @property
    def step(self) -> int:
        """Its number in the script's own epoch, of which the runs may have skipped a part."""
        return self.reference.first.real_number

    @property
    def tolerance(self) -> float:
        return TOLERANCE if self.precision == "fp32" else tolerance_between_runs(self.precision)[0]

    @property
    def floor(self) -> float:
        relative, floor = tolerance_between_runs(self.precision)
        return floor * self.tolerance / relative

    @property
    def steps(self) -> tuple[Step, Step]:
        return self.reference, self.accumulated

    @property
    def label(self) -> str:
        which = f" of optimizer {self.reference.first.optimizer + 1}" if self.optimizers > 1 else ""
        return f"step {self.step}{which}"

    @property
    def is_short(self) -> bool:
        return 0 < self.reference.rows < self.full_rows

    @property
    def layout(self) -> Step:
        """The reference's step that shows which terms a micro-batch has."""
        is_partial = self.is_short and self.reference.split.accum_steps > 1
        return self.model if is_partial else self.reference

    @property
    def has_same_parameters(self) -> bool:
        return self.reference.first.sizes == self.accumulated.first.sizes

    @cached_property
    def same_samples(self) -> bool | None:
        return same_samples(self.reference, self.accumulated)

    @cached_property
    def same_targets(self) -> bool | None:
        return same_targets(self.reference, self.accumulated)

    @cached_property
    def gradients(self) -> tuple[Tensor, Tensor]:
        """Before clipping, unless only those at the step differ."""
        first, second = self.reference.first, self.accumulated.first
        unclipped, at_step = (first.unclipped, second.unclipped), (first.at_step, second.at_step)
        if self.agrees(self._compare(*unclipped)) and not self.agrees(self._compare(*at_step)):
            return at_step
        return unclipped

    @property
    def agrees_before_clipping(self) -> bool:
        return self.agrees(self._compare(*(step.first.unclipped for step in self.steps)))

    @cached_property
    def comparison(self) -> Comparison:
        return self._compare(*self.gradients)

    @property
    def error(self) -> float:
        return self.comparison.error if self.has_same_parameters else math.nan

    def agrees(self, comparison: Comparison) -> bool:
        within = comparison.is_within(self.tolerance, self.floor)
        return within and comparison.error <= self.tolerance

    def _compare(self, right: Tensor, observed: Tensor) -> Comparison:
        given = self.reference.first.names
        names = (
            given if len(set(given)) == len(given) else [f"{n} ({i})" for i, n in enumerate(given)]
        )
        return compare(
            dict(zip(names, observed, strict=True)), dict(zip(names, right, strict=True))
        )
