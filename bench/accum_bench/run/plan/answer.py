"""What a plan found, in words and as JSON."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accum_bench.report.phrases import MIB, with_interval
from accum_bench.results.schema import Workload
from accum_bench.results.statistics import Estimate
from accum_bench.run.plan.exactness import Exactness
from accum_bench.run.plan.measurements import Measurer
from accum_bench.run.plan.sizes import sizes_of
from accum_bench.run.report.snippet import training_loop


@dataclass(frozen=True)
class Answer:
    measurer: Measurer
    workload: Workload
    exact: Exactness
    budget: int
    peaks: dict[int, int]
    step_ms: dict[int, Estimate]
    best: int
    ties: list[int]

    def lines(self) -> Iterator[str]:
        batch, ranks = self.measurer.batch, self.measurer.ranks
        full, rest = divmod(self.measurer.share, self.best)
        split = f"{full} × {self.best}" + (f" + {rest}" if rest else "")
        if ranks > 1:
            split += f" on {'the fullest' if batch % ranks else 'each'} of {ranks} ranks"
        peak = f"{self.peaks[self.best] / MIB:,.1f} MiB"
        yield f"Fastest exact split of {batch} rows: {split}, with a peak of {peak} at most:\n"
        code = training_loop(self.measurer.configuration(batch, self.best), self.workload)
        yield textwrap.indent(code, "    ")
        yield f"\n  {'micro-batch':>11}  {'peak MiB':>9}  step, ms"
        for size, used in self.peaks.items():
            time = with_interval(*self.step_ms[size]) if size in self.step_ms else ""
            time = "too large" if used > self.budget else time
            yield f"  {size:>11}  {used / MIB:>9,.1f}  {time}".rstrip()
        if ties := ", ".join(map(str, self.ties)):
            yield f"\nThere is no measurable difference to micro-batches of {ties}."
        if self.exact.reason:
            yield f"\n{self.exact.reason}."

    def for_frameworks(self, rows: int | None, settings: list[str]) -> Iterator[str]:
        batch, ranks = self.measurer.batch, self.measurer.ranks
        if rows is None:
            yield (
                f"\nThe frameworks give each rank as many rows, so they have no setting for "
                f"{batch} rows on {ranks} ranks. Plan --batch {self.measurer.share * ranks}."
            )
            return
        split = f"{self.measurer.share // rows} × {rows}"
        split += f" on each of {ranks} ranks" if ranks > 1 else ""
        nearest = "" if rows == self.best else ", the nearest split that they can make"
        yield f"\nThe frameworks at {split}{nearest}, on a full window:\n"
        yield from settings

    def fields(self) -> dict[str, Any]:
        batch, ranks = self.measurer.batch, self.measurer.ranks
        by_rank = [sizes_of(len(range(rank, batch, ranks)), self.best) for rank in range(ranks)]
        return {
            "micro_batch_sizes": by_rank[0],
            "micro_batch_sizes_by_rank": by_rank,
            "ranks": ranks,
            "peak_mib": self.peaks[self.best] / MIB,
            "memory_limit_mib": self.budget / MIB,
            "step_ms": self.step_ms[self.best].value,
        }
