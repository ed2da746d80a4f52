"""One verdict from all the steps of two runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from accum_bench.audit import coverage, mismatch, rates, shared_faults
from accum_bench.audit.judging import judge
from accum_bench.audit.pairs import FLOOR, Pair
from accum_bench.audit.records import Run
from accum_impls.verify.faults import FIXES, Finding
from accum_impls.verify.verdict import Verdict, percent, verdict_of

_WITH_TRAINER = (
    "Give Trainer a compute_loss_func that returns the summed loss ÷ num_items_in_batch, or do "
    "that in your compute_loss."
)


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    pairs: list[Pair]
    marks: set[str]


def conclude(
    reference: Run, accumulated: Run, tolerance: float, is_right_on_one_rank: Callable[[], bool]
) -> Conclusion:
    pairs, marks = _pairs(reference, accumulated, tolerance), reference.marks | accumulated.marks
    for pair in pairs:
        if finding := judge(pair, marks, is_right_on_one_rank):
            if finding.cause in ("unexplained", "batch_coupled"):
                own = [
                    p
                    for p in pairs
                    if p.reference.first.optimizer == pair.reference.first.optimizer
                ]
                finding = mismatch.repeated_penalty(own) or finding
            if finding.cause == "not_divided" and "saw-trainer" in marks and not finding.fix:
                finding = replace(finding, fix=f"{FIXES[finding.cause]} {_WITH_TRAINER}")
            return Conclusion(_at(pair, finding), pairs, marks)
    return Conclusion(_when_all_agree(reference, accumulated, pairs), pairs, marks)


def _pairs(reference: Run, accumulated: Run, tolerance: float) -> list[Pair]:
    keys = [key for key in reference.steps if key in accumulated.steps]
    optimizers = len({optimizer for _, optimizer in keys})
    return [
        Pair(
            reference.steps[key],
            accumulated.steps[key],
            tolerance,
            _full_rows(reference, key[1]),
            optimizers,
        )
        for key in keys
    ]


def _full_rows(reference: Run, optimizer: int) -> int:
    seen = [step.rows for key, step in reference.steps.items() if key[1] == optimizer]
    return max(*seen, reference.split.micro_batch * reference.split.accum_steps * reference.ranks)


def _at(pair: Pair, finding: Finding) -> Verdict:
    if pair.number > 1 or pair.optimizers > 1:
        finding = replace(finding, explanation=f"At {pair.label}: {finding.explanation}")
    verdict = verdict_of(finding)
    if verdict.verdict == "inconclusive" or not pair.has_same_parameters:
        return verdict
    if pair.agrees(pair.comparison):  # a fault that both runs have
        return verdict
    return verdict_of(finding, pair.comparison, FLOOR * pair.tolerance)


def _when_all_agree(reference: Run, accumulated: Run, pairs: list[Pair]) -> Verdict:
    error = max(pair.error for pair in pairs)
    if finding := _proves_nothing(pairs):
        return verdict_of(finding)
    for (number, optimizer), step in reference.steps.items():
        is_next = (
            max(n for n, o in (*accumulated.steps, (0, optimizer)) if o == optimizer) == number - 1
        )
        if is_next and number > 1 and 0 < step.rows < _full_rows(reference, optimizer):
            return verdict_of(mismatch.dropped_window(step.rows))
    for optimizer in range(max(pair.reference.first.optimizer for pair in pairs) + 1):
        if not (own := [pair for pair in pairs if pair.reference.first.optimizer == optimizer]):
            continue
        if found := shared_faults.hidden_by_clipping(own) or shared_faults.miscount(own):
            finding, factor = found
            if math.isnan(factor):
                return verdict_of(finding)
            return replace(verdict_of(finding), error=abs(factor - 1), scale=factor)
        if finding := rates.wrong_schedule(own):
            return replace(verdict_of(finding), error=error)
    steps = pairs[-1].number
    what = "full batch's" if reference.split.accum_steps == 1 else "reference's"
    notes = coverage.remarks(pairs)
    if len(reference.steps) != len(accumulated.steps):
        shorter = min(reference, accumulated, key=lambda run: len(run.steps))
        notes.append(
            f"The {shorter.split.title} run ended sooner. If the script counts its length in "
            "micro-batches, the split changes how long it trains."
        )
    return Verdict(
        "pass",
        error=error,
        explanation=f"The gradient equals the {what} in {steps} step{'s' * (steps > 1)}: off by "
        f"{percent(error)} at most.",
        notes=tuple(notes),
    )


def _proves_nothing(pairs: list[Pair]) -> Finding | None:
    if not any(pair.reference.first.at_step.any() for pair in pairs):
        return Finding(
            "poor_baseline",
            "The gradient is zero in both runs.",
            fix="See that the rows have targets, and that nothing clears it before the step.",
        )
    if all(
        pair.reference.rows_by_rank == pair.accumulated.rows_by_rank
        and len(pair.reference.passes) == len(pair.accumulated.passes)
        for pair in pairs
    ):
        return Finding(
            "poor_baseline",
            "Both runs split the batch in the same way, so their agreement shows nothing.",
            fix="See that the script uses the values of {micro_batch} and {accum_steps}.",
        )
    return None
