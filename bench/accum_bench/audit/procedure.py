"""The runs of an audit: two, and more only where those leave a doubt that another can settle."""

from dataclasses import replace

from accum_bench.audit.analysis.advice import for_the_framework
from accum_bench.audit.analysis.conclusion import Conclusion
from accum_bench.audit.attempt import Attempt
from accum_bench.audit.last_window import with_last_window
from accum_bench.audit.runner import WIDENED, BatchTooLargeError, CrashError, Runner
from accum_impls.bench_api import Finding, judge_logic, judge_two_runs, percent, verdict_of

_PATTERNLESS = ("unexplained", "batch_coupled")
# A ReLU or a router that rounds the other way moves a parameter's gradient by less than this.
_MOST_FROM_ROUNDING = 0.05


def audit(runner: Runner) -> Conclusion:
    attempt = Attempt(runner, "fp32")
    try:
        conclusion = _beyond_rounding(attempt)
    except CrashError as crash:
        # Fewer rows in fp32 can pass, which a run in the script's own precision never does.
        if isinstance(crash, BatchTooLargeError) or not crash.marks & WIDENED:
            raise
        runner.say("That crashed in fp32, so both runs get the script's own precision.")
        conclusion = _in_own_precision(runner)
    if conclusion.verdict and runner.options.steps is None:
        conclusion = with_last_window(conclusion, attempt, _beyond_rounding)
    return replace(conclusion, verdict=for_the_framework(conclusion.verdict, conclusion.marks))


def _beyond_rounding(attempt: Attempt) -> Conclusion:
    conclusion = attempt.conclude()
    if conclusion.verdict:
        worst = max(conclusion.pairs, key=lambda pair: pair.error)
        is_clear = judge_two_runs(worst.comparison, "fp32") == "pass"
        return conclusion if is_clear else _confirmed(attempt, conclusion)
    differing = (pair for pair in conclusion.pairs if not pair.agrees(pair.comparison))
    if conclusion.verdict.cause not in _PATTERNLESS or (pair := next(differing, None)) is None:
        return conclusion
    has_pattern = "saw-batch_norm" in conclusion.marks
    if judge_two_runs(pair.comparison, "fp32", has_pattern=has_pattern) == "fail":
        return conclusion
    return _confirmed(attempt, conclusion)


def _confirmed(attempt: Attempt, doubted: Conclusion) -> Conclusion:
    attempt.runner.say(
        "A small difference with no pattern may be rounding, so both runs get float64."
    )
    seen = f"In fp32 the gradients differ by {percent(doubted.verdict.error or 0)}"
    try:
        conclusion = replace(attempt, precision="fp64").conclude()
    except CrashError as crash:
        if doubted.verdict:
            note = f"{seen}. That is within its rounding, and the script does not run in float64."
            return _with_note(doubted, note)
        if _has_one_culprit(doubted):
            return doubted
        fix = "Try another seed. Rounding moves with it, and a fault stays."
        if isinstance(crash, BatchTooLargeError):
            fix = "It ran out of memory, so give a smaller --reference-micro-batch or --batch."
        finding = Finding(
            "poor_baseline",
            f"{seen}, with no pattern. A ReLU that rounds the other way could do that, and the "
            "script does not run in float64, which would tell.",
            fix=fix,
        )
        return replace(doubted, verdict=verdict_of(finding))
    verdict = conclusion.verdict
    if verdict.cause in _PATTERNLESS and verdict.error is not None:
        judged = judge_logic(verdict.error, adds_up=False)
        if judged.verdict == "inconclusive":
            fix = "Look for a step that stays in fp32, or for a tiny fault, and try another seed."
            finding = Finding("poor_baseline", f"{seen}, and are {judged.reason}.", fix=fix)
            return replace(conclusion, verdict=verdict_of(finding))
    if not verdict:
        return conclusion
    return _with_note(conclusion, f"{seen}, which is rounding: the figures here are from float64.")


def _with_note(conclusion: Conclusion, note: str) -> Conclusion:
    notes = (note, *conclusion.verdict.notes)
    return replace(conclusion, verdict=replace(conclusion.verdict, notes=notes))


def _has_one_culprit(conclusion: Conclusion) -> bool:
    """Rounding strikes elsewhere in each step. A fault can single out a parameter, as a router."""
    culprits = [
        {
            name
            for name, error in pair.comparison.worst(pair.tolerance, most=1000).items()
            if error > max(_MOST_FROM_ROUNDING, 10 * pair.error)
        }
        for pair in conclusion.pairs
    ]
    return len(culprits) > 1 and bool(set.intersection(*culprits))


def _in_own_precision(runner: Runner) -> Conclusion:
    """It can fail but never pass, since 16 bits hide a small fault."""
    conclusion = Attempt(runner, "bf16").conclude()
    verdict = conclusion.verdict
    if verdict or verdict.cause in _PATTERNLESS:
        finding = Finding(
            "poor_baseline",
            f"The script does not run in fp32. In its own precision the gradients differ by "
            f"{percent(verdict.error or 0)}, where rounding and a fault cannot be told apart.",
            fix="Audit it with its own options for fp32 and plain attention, or a smaller model.",
        )
        return replace(conclusion, verdict=verdict_of(finding))
    return conclusion
