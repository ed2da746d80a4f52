"""A reference run and an accumulated one, in one precision, and what they show."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from accum_bench.audit.analysis.conclusion import Conclusion, conclude
from accum_bench.audit.analysis.records import Run, read_run
from accum_bench.audit.options import Split
from accum_bench.audit.runner import Runner
from accum_bench.errors import InputError
from accum_impls.bench_api import Precision

_ROW_ORDERS = ("interleaved", "in_turn", "contiguous")
_WIDTHS = {"fp32": "float32", "fp64": "float64", "bf16": "own"}


@dataclass(frozen=True)
class Attempt:
    """`overrides` are the probe's settings for both runs, and `by_run` those for one of them."""

    runner: Runner
    precision: Precision
    overrides: dict[str, Any] = field(default_factory=dict)
    by_run: dict[str, dict[str, Any]] = field(default_factory=dict)

    def conclude(self) -> Conclusion:
        options = self.runner.options
        reference = self._run(options.reference)

        def against(accumulated: Run) -> Conclusion:
            steps = self.overrides.get("steps", options.first_steps)
            return conclude(reference, accumulated, self.precision, steps, is_right_on_one_rank)

        @cache
        def is_right_on_one_rank() -> bool:
            self.runner.say("k equals the number of ranks, so one rank has to tell them apart.")
            alone = self._run(options.on(1), reference, goes_on=False, skipped_batches=0)
            first = conclude(reference, alone, self.precision, 1, lambda: False).pairs[0]
            return first.agrees(first.comparison)

        first = against(self._run(options.accumulated, reference))
        if first.verdict.verdict != "inconclusive" or "saw-draws_on_ranks" not in first.marks:
            return first
        for order in _ROW_ORDERS:
            if f"order-{order}" not in first.marks:
                self.runner.say("The ranks may share the rows in another order.")
                other = against(self._run(options.accumulated, reference, row_order=order))
                if other.verdict.verdict != "inconclusive":
                    return other
        return first

    def _run(self, split: Split, reference: Run | None = None, **own: Any) -> Run:
        options = self.runner.options
        overrides = {
            "width": _WIDTHS[self.precision],
            "goes_on": options.steps is None,
            "patience_s": options.patience_s,
        }
        if reference is not None:
            # Where the reference has run out of rows, the accumulated run may have some left.
            has_ended = "left_the_loop" in reference.marks
            overrides |= {
                "may_shuffle": split.ranks == 1 or "saw-shuffle" in reference.marks,
                "later_steps": tuple(sorted({number for number, _ in reference.steps})),
                "last_step": reference.steps_made + has_ended,
            }
        overrides |= self.overrides | self.by_run.get(split.title, {}) | own
        run = read_run(self.runner.run(split, **overrides))
        if options.ranks is not None and run.ranks != split.ranks:
            raise InputError(
                f"With {{ranks}} = {split.ranks}, the script's process group has {run.ranks}. "
                "The placeholder has to set the number of processes, as in --nproc-per-node."
            )
        return run
