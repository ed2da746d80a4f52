"""Looks for a case that a strategy fails, shrinks it, and has the failure diagnosed."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from accum_impls.verify._cases.case import (
    MANY_MICRO_BATCHES,
    Case,
    Scope,
    in_two_rows,
    with_rows_joined,
)
from accum_impls.verify._cases.fixed_cases import fixed_cases, well_conditioned
from accum_impls.verify._cases.runner import Runner
from accum_impls.verify._errors import StrategyRaisedError
from accum_impls.verify._verdict import Verdict

_MOST_TRIES_TO_SHRINK = 150
_MICRO_BATCHES_A_TRY = 16  # a larger case counts as several
_MOST_PAIRS = 4
_SYMPTOMS = (None, "non_finite", "precision_loss", "hang")  # all else is a wrong gradient


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    cases: int
    diagnosed: Case | None = None
    smallest: Case | None = None

    def account(self, how_to_replay: Callable[[str], str]) -> str:
        blocks = [str(self.verdict)]
        if self.smallest is not None:
            assert self.diagnosed is not None
            if self.smallest != self.diagnosed and self.verdict.error is not None:
                blocks.append("The figures are from a larger case, in which faults look different.")
            lines = [
                "The smallest failing case, as targets in each row, with | between micro-batches:",
                *(f"  {line}" for line in self.smallest.describe()),
                f"Replay it: {how_to_replay(self.smallest.code)}",
            ]
            blocks.append("\n".join(lines))
        return "\n\n".join(blocks)


def replay(run: Runner, case: Case) -> Outcome:
    verdict = run(case, True)
    return Outcome(verdict, 1) if verdict else Outcome(verdict, 1, case, case)


def search(run: Runner, scope: Scope, examples: int, seed: int) -> Outcome:
    """Raises if the strategy does so on the plainest case, since then nothing was judged."""
    verdicts: dict[Case, Verdict] = {}
    for case in fixed_cases(scope):
        verdict = verdicts[case] = run(case, True)
        if verdict.verdict != "fail":
            continue
        if verdict.cause is None and len(verdicts) == 1:
            raise StrategyRaisedError(verdict.explanation)
        smallest = case
        if _can_go_on(verdict, scope):
            alike = _failing_cases(run, scope, verdicts, examples, seed, _symptom(verdict))
            smallest = min([case, *alike], key=lambda each: each.size)
            if scope.ranks == 1 and smallest.size[0] > 2:  # hypothesis can get stuck on the way
                smallest = next(_failing_like(verdict, run, in_two_rows(case)), smallest)
        return Outcome(verdict, len(verdicts), case, smallest)
    failing = _failing_cases(run, scope, verdicts, examples, seed)
    if not failing:
        return Outcome(_summary(list(verdicts.values())), len(verdicts))
    smallest = min(failing, key=lambda each: each.size)
    if not _can_go_on(verdicts[smallest], scope):
        return Outcome(verdicts[smallest], len(verdicts), smallest, smallest)
    # In the smallest case, different faults look alike.
    for case in (well_conditioned(failing[0]), failing[0], smallest):
        verdict = run(case, True)
        if verdict.verdict == "fail" and _symptom(verdict) == _symptom(verdicts[smallest]):
            return Outcome(verdict, len(verdicts), case, smallest)
    explanation = "It failed once and passed the same case later, so it keeps state or is random."
    verdict = replace(verdicts[smallest], explanation=explanation)
    return Outcome(verdict, len(verdicts), smallest, smallest)


def _failing_like(verdict: Verdict, run: Runner, candidates: list[Case]) -> Iterator[Case]:
    for case in candidates[:_MOST_PAIRS]:
        if (own := run(case, False)).verdict == "fail" and _symptom(own) == _symptom(verdict):
            yield case


def _failing_cases(
    run: Runner,
    scope: Scope,
    verdicts: dict[Case, Verdict],
    examples: int,
    seed: int,
    symptom: str | None = None,
) -> list[Case]:
    """The cases that fail like the first one, in the order found. Adds to `verdicts`."""
    # Only here, since a survey's worker loads this module in environments without hypothesis.
    import hypothesis
    from hypothesis import HealthCheck, Phase, Verbosity

    from accum_impls.verify._cases.generators import cases

    failing: dict[Case, None] = {}
    tries_left = _MOST_TRIES_TO_SHRINK

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(cases(scope))
    def passes(case: Case) -> None:
        attempt(case)

    def attempt(case: Case) -> None:
        nonlocal symptom, tries_left
        if case not in verdicts:
            if tries_left <= 0:
                return
            tries_left -= _tries_for(case) if failing else 0
            # Kept, so that hypothesis gets the same answer twice even from a strategy with state.
            verdicts[case] = run(case, False)
        verdict = verdicts[case]
        if verdict.verdict != "fail":
            return
        symptom = symptom or _symptom(verdict)
        if _symptom(verdict) == symptom:
            failing[case] = None
        if not _can_go_on(verdict, scope):
            raise _StopError
        if case in failing:
            raise _FailedError

    with contextlib.suppress(_FailedError, _StopError):
        try:
            passes()
        except _FailedError:
            # Hypothesis drops rows and shortens them, but never joins two into a longer one.
            tries_left = 1
            attempt(with_rows_joined(min(failing, key=lambda each: each.size)))
    return list(failing)


def _tries_for(case: Case) -> int:
    k = MANY_MICRO_BATCHES if case.repeats > 1 else sum(len(window[0]) for window in case.windows)
    return max(1, k // _MICRO_BATCHES_A_TRY)


class _FailedError(Exception):
    pass


class _StopError(BaseException):
    """Not an Exception, which hypothesis would go on to shrink."""


def _symptom(verdict: Verdict) -> str:
    return str(verdict.cause) if verdict.cause in _SYMPTOMS else "wrong"


def _can_go_on(verdict: Verdict, scope: Scope) -> bool:
    """After a hang or an exception, ranks may be out of step for good."""
    return scope.ranks == 1 or verdict.cause not in (None, "hang")


def _summary(verdicts: list[Verdict]) -> Verdict:
    passed = [each for each in verdicts if each]
    undecided = [each for each in verdicts if not each]
    if len(undecided) > len(verdicts) // 10:
        return undecided[0]
    error = max(each.error or 0 for each in passed)
    explanation = (
        f"The gradient equals the full batch's in {len(passed)} cases: off by at most "
        f"{error:.0e} in float64, and within the tolerance in its own precision."
    )
    notes = [f"{len(undecided)} more could not be judged. {each.explanation}" for each in undecided]
    notes = [*dict.fromkeys(note for each in passed for note in each.notes), *notes[:1]]
    return Verdict("pass", error=error, explanation=explanation, notes=tuple(notes))
