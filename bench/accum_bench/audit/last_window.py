"""Gets to the end of an epoch that the first runs did not reach."""

from collections.abc import Callable
from dataclasses import replace

from accum_bench.audit.analysis.conclusion import Conclusion, passed
from accum_bench.audit.attempt import Attempt
from accum_bench.audit.runner import ScriptError
from accum_impls.bench_api import Finding, verdict_of

_KEPT_WINDOWS = 2  # full ones, before the last


def with_last_window(
    first: Conclusion, attempt: Attempt, conclude: Callable[[Attempt], Conclusion]
) -> Conclusion:
    """`first` has passed. That stands only if the epoch's last window passes too, or is a full one
    that cannot be reached."""
    batch, epoch = attempt.runner.options.batch, first.reference.epoch
    has_ended = "left_the_loop" in first.reference.marks  # so training never gets there
    has_a_remainder = epoch.has_a_remainder(batch) or (
        not epoch.rows and first.accumulated.epoch.has_a_remainder(batch)
    )
    if first.has_last_window or has_ended or not (has_a_remainder or epoch.batches):
        return first
    is_in_doubt = has_a_remainder
    why = "It is too far to run to, and only a DataLoader's epoch can be shortened."
    if "crashed" in first.marks:
        why = f"The script crashed after step {first.reference.steps_made}."
    elif epoch.loader and first.accumulated.epoch.loader:
        try:
            shortened = conclude(_shortened(first, attempt))
        except ScriptError as error:
            why = f"The script does not get through a shortened epoch. {error}"
        else:
            if _can_be_trusted(shortened):
                return _joined(first, shortened)
            is_in_doubt = is_in_doubt or not shortened.verdict
            why = "The script works out the epoch's length without its loader."
        if epoch.steps(batch) * epoch.step_s <= attempt.runner.options.patience_s:
            attempt.runner.say(f"{why} So both runs go there step by step.")
            whole = conclude(replace(attempt, overrides={"may_shorten": False}))
            if whole.has_last_window or not whole.verdict:
                return whole
    if not is_in_doubt:
        return first
    steps = epoch.steps(batch)
    finding = Finding(
        "not_exercised",
        f"The gradient is right so far, but the epoch's last window is at step {steps:,}, "
        f"and the audit did not get there. {why}",
        fix=f"Audit it on fewer rows, or give --steps {steps + 1} and a --timeout that allows for "
        "them. With --steps 3 the audit leaves that window out.",
    )
    return replace(first, verdict=verdict_of(finding))


def _shortened(first: Conclusion, attempt: Attempt) -> Attempt:
    batch, epoch = attempt.runner.options.batch, first.reference.epoch
    windows = epoch.steps(batch) - 1 - _KEPT_WINDOWS
    attempt.runner.say(f"To get to the epoch's last window, both runs skip {windows:,} steps.")
    by_run = {
        run.split.title: {
            "skipped_loader": run.epoch.loader,
            "skipped_batches": windows * run.epoch.pace,
            "skipped_steps": windows,
        }
        for run in (first.reference, first.accumulated)
    }
    overrides = attempt.overrides | {"steps": _KEPT_WINDOWS + 2}
    return replace(attempt, overrides=overrides, by_run=by_run)


def _can_be_trusted(shortened: Conclusion) -> bool:
    """A loop that knows the real length may miss the end, and seem to drop or carry it."""
    if not all("shortened" in run.marks for run in (shortened.reference, shortened.accumulated)):
        return False
    has_stepped_rightly = shortened.verdict and not shortened.end_notes
    if has_stepped_rightly or "reads_the_length" not in shortened.marks:
        return shortened.has_last_window or not shortened.verdict
    return False


def _joined(first: Conclusion, shortened: Conclusion) -> Conclusion:
    later = [pair for pair in shortened.pairs if pair.number > _KEPT_WINDOWS]
    pairs = [*(each for each in first.pairs if not later or each.step < later[0].step), *later]
    verdict = shortened.verdict
    if verdict:
        verdict = passed(pairs, (*first.verdict.notes, *shortened.end_notes))
    marks = first.marks | shortened.marks
    return replace(first, verdict=verdict, pairs=pairs, marks=marks, has_last_window=True)
