"""Takes two runs' steps in order, up to the first fault or to where their rows part."""

import math
from collections.abc import Callable
from dataclasses import replace

from accum_bench.audit.analysis import comparability, mismatch, moving_state, window_lengths
from accum_bench.audit.analysis.records import Run, Step
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.window_lengths import Parting
from accum_impls.bench_api import Finding, verdict_of
from accum_impls.verify import Verdict


class Traversal:
    def __init__(
        self,
        reference: Run,
        accumulated: Run,
        marks: set[str],
        first_steps: int,
        is_right_on_one_rank: Callable[[], bool],
    ) -> None:
        self.reference, self.accumulated, self.marks = reference, accumulated, marks
        self.first_steps, self.is_right_on_one_rank = first_steps, is_right_on_one_rank
        self.agreed: list[Pair] = []
        self.parting: Parting | None = None
        self.last_step = 0
        self.has_seen_a_short_step = False

    def through(self, pairs: list[Pair]) -> Verdict | None:
        by_key = {(pair.number, pair.reference.first.optimizer): pair for pair in pairs}
        for key, step in self.accumulated.steps.items():
            earlier = [each for each in self.agreed if each.reference.first.optimizer == key[1]]
            if (pair := by_key.get(key)) is not None:
                later = (each for (n, o), each in by_key.items() if o == key[1] and n > key[0])
                found = self._judge(pair, earlier, next(later, None))
            elif earlier and 0 < step.rows != earlier[0].full_rows:
                usual, epoch = earlier[0], self.reference.epoch
                found = window_lengths.of_one_step(
                    step, usual.model, earlier, epoch, usual.full_rows
                )
            else:
                continue
            self.last_step = key[0]
            is_short = pair.is_short if pair else step.rows < earlier[0].full_rows
            self.has_seen_a_short_step |= is_short
            if isinstance(found, Parting):
                self.parting = found
                found = window_lengths.own_weights(step, earlier) if earlier else None
                return self._at(step, None, found) if found else None
            if found:
                return self._at(step, pair, found)
            self.agreed += [pair] if pair else []
        self._after_the_last_step()
        return None

    def end_notes(self) -> tuple[str, ...]:
        dropped = (p.accumulated.first for p in self.agreed if p.accumulated.first.dropped)
        if self.parting is None and next(dropped, None):
            return (
                "Both runs drop the rows that are left at the epoch's end, as drop_last would.",
            )
        return (self.parting.note,) if self.parting else ()

    def _judge(
        self, pair: Pair, earlier: list[Pair], following: Pair | None
    ) -> Finding | Parting | None:
        if finding := comparability.broken(pair):
            return finding
        if pair.agrees(pair.comparison):
            return moving_state.in_what_is_kept(pair)
        if finding := mismatch.left_by_another_loss(pair):
            return finding
        if pair.same_samples is False:
            is_late = pair.number > self.first_steps
            if found := window_lengths.explain(pair, earlier, self.reference.epoch, is_late):
                return found
        return mismatch.explain(pair, following, self.marks, self.is_right_on_one_rank)

    def _after_the_last_step(self) -> None:
        """The accumulated run may have ended without a step on the reference's last rows."""
        step = self.reference.steps.get((self.accumulated.steps_made + 1, 0))
        if step and self.agreed and 0 < step.rows < self.agreed[0].full_rows:
            self.parting = Parting(window_lengths.dropped_note(step.rows))
            self.has_seen_a_short_step = True
        self.last_step = max(
            self.last_step, min(self.reference.steps_made, self.accumulated.steps_made)
        )

    def _at(self, step: Step, pair: Pair | None, finding: Finding) -> Verdict:
        number, optimizer = step.first.real_number, step.first.optimizer
        has_several = any(key[1] for key in self.reference.steps)
        label = f"step {number}" + (f" of optimizer {optimizer + 1}" if has_several else "")
        is_short = pair.is_short if pair else self.parting
        if is_short or finding.fix == window_lengths.STEP_ON_IT:
            finding = replace(finding, explanation=f"{finding.explanation} {self._affected(step)}")
            label = "the epoch's end" + (f", for optimizer {optimizer + 1}" if has_several else "")
        if number > 1 or has_several:
            finding = replace(finding, explanation=f"At {label}: {finding.explanation}")
        return _with_figures(pair, finding)

    def _affected(self, step: Step) -> str:
        epoch = self.reference.epoch
        steps = math.ceil(epoch.rows / step.split.batch) if epoch.rows else step.first.real_number
        return f"That affects 1 of the {steps:,} steps of each epoch."


def _with_figures(pair: Pair | None, finding: Finding) -> Verdict:
    verdict = verdict_of(finding)
    if pair is None or verdict.verdict == "inconclusive" or not pair.has_same_parameters:
        return verdict
    if pair.agrees(pair.comparison):  # the gradient does not show it
        return verdict
    return verdict_of(finding, pair.comparison, pair.floor)
