"""Steps whose rows differ because of where the windows end."""

from dataclasses import dataclass, replace
from itertools import accumulate

from accum_bench.audit.analysis.records import Epoch, Step
from accum_bench.audit.analysis.samples import same_samples
from accum_bench.audit.analysis.step_pairs import Pair
from accum_bench.audit.analysis.terms import Series, is_near, series_of
from accum_impls.bench_api import Finding

STEP_ON_IT = "Also step after the epoch's last micro-batch, and divide by what that window holds."


@dataclass(frozen=True)
class Parting:
    """From here on the runs have other rows in each step, through no fault of the loop."""

    note: str


def explain(
    pair: Pair, earlier: list[Pair], epoch: Epoch, is_late: bool
) -> Finding | Parting | None:
    """For a pair whose rows differ. None if the windows' ends do not explain that."""
    step, full, batch = pair.accumulated, pair.full_rows, pair.reference.split.batch
    if pair.reference.rows == step.rows and not pair.is_short:
        is_past_the_epoch = pair.number > 1 and 0 < epoch.steps(batch) <= pair.number
        return _other_rows(pair) if is_late or is_past_the_epoch else None
    if not _has_the_asked_size(pair) or (pair.is_short and pair.number == 1):
        return None
    if pair.number > 1 and (_starts_with(step, pair.reference) or step.rows > full):
        if pair.is_short or epoch.has_a_remainder(batch) or not epoch.steps(batch):
            return _carried(pair)
    elif pair.is_short:
        return (
            _other_rows(pair)
            if len(step.shares) > 1
            else Parting(dropped_note(pair.reference.rows))
        )
    return of_one_step(step, pair.reference, earlier, epoch, full)


def of_one_step(
    step: Step, reference: Step, earlier: list[Pair], epoch: Epoch, full: int
) -> Finding | Parting:
    """For an accumulated step of another length, where the reference's is a full one."""
    number, batch = step.first.number, step.split.batch
    if step.rows > full and number > 1 and (epoch.has_a_remainder(batch) or not epoch.steps(batch)):
        return _carried_rows(step.rows - full)
    is_after_the_end = any(pair.is_short for pair in earlier)
    is_at_the_end = number > 1 and (
        not epoch.rows or step.first.real_number == epoch.rows // batch + 1
    )
    if step.first.unused_rows - reference.first.unused_rows >= full - step.rows > 0 and (
        len(step.shares) == 1
    ):
        return Finding(
            "gradients_lost",
            f"Of the {full} rows that ran forward, only {step.rows} ran backward.",
        )
    if step.rows < full and is_at_the_end and not is_after_the_end:
        return Parting(
            f"The accumulated run steps on the epoch's last {step.rows} rows, which the reference "
            "drops. That step's weights are right."
        )
    return _wrong_length(step, reference, full, is_after_the_end)


def _has_the_asked_size(pair: Pair) -> bool:
    """Otherwise the placeholders mean something else to the script."""
    sizes = [max(step.rows_by_rank[0], default=0) for step in (pair.model, pair.accumulated)]
    asked = [step.split.micro_batch for step in pair.steps]
    return (
        all(sizes)
        and sizes[1] * asked[0] <= sizes[0] * asked[1]
        and (pair.number > 1 or sizes[1] * asked[0] == sizes[0] * asked[1])
    )


def _starts_with(step: Step, reference: Step) -> bool:
    """Whether its first passes have the reference's rows, and further ones follow."""
    by_pass = zip(*(share.rows_by_pass() for share in step.shares), strict=False)
    totals = list(accumulate(sum(map(sum, each)) for each in by_pass))
    if reference.rows not in totals[:-1]:
        return False
    count = totals.index(reference.rows) + 1
    start = [replace(share, passes=share.passes[:count]) for share in step.shares]
    return bool(same_samples(reference, replace(step, shares=start)))


def _carried(pair: Pair) -> Finding:
    left = pair.reference.rows if pair.is_short else pair.accumulated.rows - pair.full_rows
    return _carried_rows(left)


def _carried_rows(rows: int) -> Finding:
    text = f"The epoch's last {rows} rows got no step of their own, and went into the next "
    return Finding("short_window", text + "epoch's first.", fix=STEP_ON_IT)


def dropped_note(rows: int) -> str:
    return (
        f"The accumulated run drops the epoch's last {rows} rows, as drop_last would, and the "
        "reference trains on them."
    )


def _other_rows(pair: Pair) -> Parting:
    return Parting(
        f"From step {pair.step} on the runs have other rows, as when they drop or pad the "
        "epoch's last ones differently. No later step is compared."
    )


def _wrong_length(step: Step, reference: Step, full: int, is_after_the_end: bool) -> Finding:
    k, number = step.split.accum_steps, step.first.number
    length = round(k * step.rows / full)
    which = "The first step" if number == 1 else "This step"
    text = f"{which} has {length} micro-batch{'' if length == 1 else 'es'}, and should have {k}."
    if reference.rows > full:
        text += f" The reference's is too long as well, with {reference.rows} rows."
    fix = "Count the micro-batches from 1, and step when that count divides by k, as in "
    fix += "`(i + 1) % k == 0`."
    if is_after_the_end:
        fix = "Start the count of micro-batches anew after each step, or with each epoch."
    elif length == 1 == number:
        fix += " Step only then, and take k from {accum_steps}."
    elif number > 1:
        fix += " A micro-batch that is skipped must not skip the step."
    return Finding("short_window", text, fix=fix)


def own_weights(step: Step, earlier: list[Pair]) -> Finding | None:
    """A step that the reference lacks has to weigh as much as its run's full ones."""
    model, k = earlier[0].model, step.split.accum_steps
    full = [series_of(pair.accumulated, model) for pair in earlier if not pair.is_short]
    known, own = [each for each in full if each], series_of(step, model)
    if not own or not known or any(len(each) != len(own) for each in known):
        return Finding(
            "poor_baseline",
            "The reference has no step with these rows, and the loss's terms cannot be read.",
            fix="Give both runs the same rows there: drop the last batch in neither.",
        )
    for series, *usual in zip(own, *known, strict=True):
        measures = zip(_measures(series), *map(_measures, usual), strict=False)
        steady = [(a, b[0]) for a, *b in measures if all(is_near(each, b[0]) for each in b)]
        is_uneven = series.even_weight is None and all(each.even_weight for each in usual)
        if series.filled and is_uneven and not series.term.is_penalty:
            text = "Its micro-batches were each divided by their own count, which differ here."
            return Finding("mean_of_means", text)
        if series.filled and steady and not any(is_near(*each, 1e-4) for each in steady):
            length = len({part.position for part in series.parts})
            return Finding(
                "short_window",
                f"The window has {length} of {k} micro-batches, and its loss weighs "
                f"{steady[0][0] / steady[0][1]:.3g} of a full window's.",
            )
    return None


def _measures(series: Series) -> list[float]:
    """A term's whole weight, by each way of counting it."""
    parts = series.parts
    if series.term.is_penalty or not series.counts:
        return [sum(part.got for part in parts)]
    by_items = [sum(p.got * p.counts[index] for p in parts) for index in range(len(series.counts))]
    return [*by_items, sum(part.got * part.rows for part in parts)]
