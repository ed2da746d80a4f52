"""One verdict from all the steps of two runs."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from accum_bench.audit.analysis import denominators, learning_rates, term_weights, updates
from accum_bench.audit.analysis.coupled_terms import nonlinear_term
from accum_bench.audit.analysis.hidden_faults import hidden_by_clipping
from accum_bench.audit.analysis.records import Run, Step
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.traversal import Traversal
from accum_impls.bench_api import Finding, Precision, percent, verdict_of
from accum_impls.verify import Verdict


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    pairs: list[Pair]
    marks: set[str]
    reference: Run
    accumulated: Run
    last_step: int  # up to which the runs were followed
    has_last_window: bool = False  # whether that takes in the end of an epoch
    end_notes: tuple[str, ...] = ()  # about that end


def conclude(
    reference: Run,
    accumulated: Run,
    precision: Precision,
    first_steps: int,
    is_right_on_one_rank: Callable[[], bool],
) -> Conclusion:
    accumulated = updates.at_the_references_rate(reference, accumulated)
    marks, pairs = reference.marks | accumulated.marks, _pairs(reference, accumulated, precision)
    walk = Traversal(reference, accumulated, marks, first_steps, is_right_on_one_rank)
    verdict = walk.through(pairs)
    if verdict is None:
        pairs = walk.agreed
        verdict = _when_all_agree(walk)
    else:
        pairs = [pair for pair in pairs if pair.number <= max(first_steps, walk.last_step)]
    steps = reference.epoch.steps(reference.split.batch)
    is_at_the_end = 0 < steps <= walk.last_step + bool(walk.parting)
    has_last_window = is_at_the_end if steps else walk.has_seen_a_short_step
    return Conclusion(
        verdict,
        pairs,
        marks,
        reference,
        accumulated,
        walk.last_step,
        has_last_window,
        walk.end_notes(),
    )


def _pairs(reference: Run, accumulated: Run, precision: Precision) -> list[Pair]:
    keys = [key for key in reference.steps if key in accumulated.steps]
    models = {optimizer: _full_step(reference, optimizer) for _, optimizer in keys}
    batch = reference.split.batch * reference.ranks
    return [
        Pair(
            reference.steps[key],
            accumulated.steps[key],
            precision,
            max(models[key[1]].rows, batch),
            len(models),
            models[key[1]],
        )
        for key in keys
    ]


def _full_step(reference: Run, optimizer: int) -> Step:
    """The first can be too long, and the second an epoch's last."""
    first = [step for key, step in reference.steps.items() if key[1] == optimizer][:3]
    rows = Counter(step.rows for step in first).most_common(1)[0][0]
    return next(step for step in first if step.rows == rows)


def _when_all_agree(walk: Traversal) -> Verdict:
    pairs, reference, accumulated = walk.agreed, walk.reference, walk.accumulated
    if finding := _proves_nothing(pairs):
        return verdict_of(finding)
    error = max(pair.error for pair in pairs)
    if walk.parting and not any(pair.reference.first.pace for pair in pairs[1:2]):
        # A rate that is set for each epoch now moves at other steps.
        reference = replace(reference, curves=_up_to(reference, walk.last_step - 1))
    for optimizer in sorted({pair.reference.first.optimizer for pair in pairs}):
        own = [pair for pair in pairs if pair.reference.first.optimizer == optimizer]
        if found := hidden_by_clipping(own) or denominators.miscount(own):
            finding, factor = found
            if math.isnan(factor):
                return verdict_of(finding)
            return replace(verdict_of(finding), error=abs(factor - 1), scale=factor)
        if finding := _unseen_in_the_gradient(own, walk.is_right_on_one_rank):
            return verdict_of(finding)
        # A shortened epoch has another schedule, and the first runs have judged the real one.
        if "shortened" in walk.marks:
            continue
        for check in (learning_rates.wrong_schedule, updates.wrong_settings):
            if finding := check(reference, accumulated, own):
                return replace(verdict_of(finding), error=error)
    if finding := _lacks_steps(reference, accumulated, walk.first_steps):
        return verdict_of(finding)
    notes = [
        *walk.end_notes(),
        *denominators.constant_denominators(pairs),
        *learning_rates.remarks(pairs),
    ]
    if "crashed" in reference.marks and "left_the_loop" not in reference.marks:
        notes.append(f"The reference crashed after step {reference.steps_made}.")
    if not walk.parting and accumulated.steps_made < reference.steps_made:
        notes.append(
            "The accumulated run ended sooner. If the script counts its length in micro-batches, "
            "the split changes how long it trains."
        )
    return passed(pairs, tuple(notes))


def passed(pairs: list[Pair], notes: tuple[str, ...]) -> Verdict:
    error, steps = max(pair.error for pair in pairs), len({pair.step for pair in pairs})
    what = "full batch's" if pairs[0].reference.split.accum_steps == 1 else "reference's"
    if factor := next((f for p in pairs if (f := p.accumulated.first.rate_factor) != 1), None):
        note = f"SGD's rate is × {factor:.4g} and the gradient × {1 / factor:.4g}, which gives the "
        notes = tuple(dict.fromkeys((note + "same step. With Adam it would not.", *notes)))
    explanation = f"The gradient equals the {what} in {steps} step{'s' if steps > 1 else ''}: "
    explanation += f"off by {percent(error)} at most."
    return Verdict("pass", error=error, explanation=explanation, notes=notes)


def _up_to(run: Run, steps: int) -> dict[int, dict[str, Tensor]]:
    return {key: {n: c[:steps] for n, c in each.items()} for key, each in run.curves.items()}


def _unseen_in_the_gradient(
    pairs: list[Pair], is_right_on_one_rank: Callable[[], bool]
) -> Finding | None:
    """A small term with the wrong weight, or clipping or a threshold that has not bitten yet."""
    for pair in pairs:
        finding = updates.clipped_inside_the_window(pair) or updates.wrong_limit(pair)
        finding = finding or nonlinear_term(pair, is_unseen=True)
        if finding := finding or term_weights.wrong_weights(
            pair, is_right_on_one_rank, only_certain=True
        ):
            return finding
    return None


def _lacks_steps(reference: Run, accumulated: Run, first_steps: int) -> Finding | None:
    theirs, ours = ({key[1] for key in run.steps} for run in (reference, accumulated))
    if theirs == ours:
        return None
    return Finding(
        "poor_baseline",
        f"{len(theirs)} optimizers stepped in the reference, and {len(ours)} in the other run.",
        fix=f"See that each one counts optimizer steps, or give --steps above {first_steps}.",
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
            fix="See that the script uses the values of {micro_batch} and {accum_steps}. If it "
            "always takes each row alone, there is no split to check.",
        )
    return None
