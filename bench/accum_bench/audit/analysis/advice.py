"""The fix for a script in a framework, which is mostly one line."""

from dataclasses import replace

from accum_impls.bench_api import FIXES
from accum_impls.verify import Verdict

_MENDED = ("mean_of_means", "not_divided", "non_finite", "per_rank_denominator")
_MENDED_AFTER = {
    "divided_twice": "Remove your own division by k.",
    "world_size_factor": "Remove any factor of your own for the number of ranks.",
    "miscounted_denominator": FIXES["miscounted_denominator"],
}
# Trainer runs on Accelerate, so it comes first.
_LINES = {
    "saw-trainer": "before trainer.train(): accum_impls.make_exact(trainer)",
    "saw-lightning": "before trainer.fit(): accum_impls.make_exact(trainer)",
    "saw-accelerate": "before accelerator.prepare(): accum_impls.make_exact(accelerator)",
}
_READS_AHEAD = (
    "Once its loader has been read to the end, accelerator.accumulate steps on every micro-batch. "
    "In a loop that reads a window ahead, leave it out, and set accelerator.sync_gradients to "
    "whether the micro-batch is the window's last."
)


def for_the_framework(verdict: Verdict, marks: set[str]) -> Verdict:
    framework = next((mark for mark in _LINES if mark in marks), None)
    if framework is None or verdict.verdict != "fail":
        return verdict
    if framework == "saw-accelerate" and "This step has 1 micro-batch" in verdict.explanation:
        return replace(verdict, fix=_READS_AHEAD)
    line = f"Import accum_impls, and add this line {_LINES[framework]}"
    is_trainers_count = framework == "saw-trainer" and "before the shift" in verdict.explanation
    if verdict.cause in _MENDED or verdict.fix == FIXES["short_window"] or is_trainers_count:
        return replace(verdict, fix=line)
    if verdict.cause in _MENDED_AFTER:
        return replace(verdict, fix=f"{_MENDED_AFTER[verdict.cause]} {line}")
    return verdict
