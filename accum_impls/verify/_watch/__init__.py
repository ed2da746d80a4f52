"""Checks the training that runs inside a `with` block, from its backward passes alone."""

import logging

from accum_impls._observer.observer import Observer
from accum_impls._observer.records import StepRecord
from accum_impls.verify._verdict import Verdict
from accum_impls.verify._watch.exchange import Exchange
from accum_impls.verify._watch.judge import Judge

_log = logging.getLogger("accum_impls")
_active: list["Watched"] = []


class Watched:
    """What `watch` has seen so far. On several ranks, each has the same."""

    def __init__(self, steps: int | None) -> None:
        self._steps, self._judge, self._exchange = steps, Judge(), Exchange()
        self._observer = Observer(self._on_step, self._on_pass)
        self._answer = self._judged([])
        self._is_over = self._was_entered = False

    @property
    def verdict(self) -> Verdict:
        """On the steps so far. Once a step has failed, it stays that step's."""
        return self._answer[0]

    @property
    def not_exercised(self) -> list[str]:
        """The faults that those steps could not have shown."""
        return self._answer[1]

    def __enter__(self) -> "Watched":
        if _active:
            raise ValueError("Another watch() is on already. Use its verdict, or end it first.")
        if self._was_entered:
            raise ValueError("This watch() has been used. Call watch() again for another block.")
        self._was_entered = True
        _active.append(self)
        self._observer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._observer.stop()
        _active.clear()

    def _on_pass(self) -> None:
        if self._is_over or (self._steps is not None and self._observer.has_seen(self._steps)):
            self._observer.stop()

    def _on_step(self, record: StepRecord) -> None:
        if self._is_over or (self._steps is not None and record["number"] > self._steps):
            return
        if record["ranks"] == 1:
            self._answer = self._judged([record])
        else:
            try:
                self._answer = self._exchange.judged(record, self._judged)
            except RuntimeError:
                self._judge.doubt("Not every rank came to this step inside watch().")
                self._answer, self._is_over = self._judged([]), True
        if self.verdict.verdict == "fail":
            self._is_over = True
            if record["rank"] == 0:
                _log.warning("accum_impls.verify.watch: %s", self.verdict)

    def _judged(self, records: list[StepRecord]) -> tuple[Verdict, list[str]]:
        if records:
            self._judge.add(records)
        return self._judge.verdict(), self._judge.not_exercised()


def watch(steps: int | None = None) -> Watched:
    """Checks the gradient accumulation of whatever trains inside the `with` block.

    It only observes, so the weights come out the same without it. The first wrong step is logged
    at once, as a warning. On several ranks, enter it on each.

    Args:
        steps: How many optimizer steps to check. Training goes on after them. All, if left out.

    Returns:
        A context manager whose `verdict` is a `Verdict`, during the block and after it. Its
        `not_exercised` lists the faults that the checked steps could not have shown.

    Raises:
        ValueError: If `steps` is not a positive integer, or another watch is on.
    """
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps has to be a positive integer or None, not {steps!r}.")
    return Watched(steps)
