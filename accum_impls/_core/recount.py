"""Lets a loss tell its window what it really divided by, which `count` could not know beforehand.

The window weighs each sum by the counts that it was given. Their total differs from the true one
by one factor, which it takes out of the gradient at the end.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accum_impls._core.terms import Terms, add_terms, as_terms
from accum_impls._core.trained_tensors import Trained


@dataclass(frozen=True)
class ReportedCount:
    total: Tensor  # the summed loss, as it was returned
    count: Tensor | float
    expected: Tensor | float  # what `count(batch)` gave
    remedy: str

    @property
    def is_seen_to_agree(self) -> bool:
        """False where asking would wait for a GPU."""
        is_on_host = all(getattr(each, "is_cpu", True) for each in (self.count, self.expected))
        return is_on_host and float(self.count) == float(self.expected)

    def require_as_expected(self) -> None:
        """For a caller that will divide by the expected count, and correct nothing."""
        count, expected = float(self.count), float(self.expected)
        if not math.isclose(count, expected, rel_tol=1e-6):
            raise ValueError(
                f"The model divides its loss by {count:g}, where the objective counts "
                f"{expected:g} targets. {self.remedy}"
            )


class Recount:
    """A window, as the loss that it calls sees it."""

    def __init__(self, *, is_one_batch: bool, micro_batches: list[Any]) -> None:
        self.is_one_batch, self.micro_batches = is_one_batch, micro_batches
        self.notes: dict[Any, Any] = {}  # the loss's own, from one micro-batch to the next
        # Each is called at the end, with the true counts of this rank and of all.
        self.checks: list[Callable[[Tensor, Tensor], None]] = []
        self._reports: list[ReportedCount] = []

    def report(self, report: ReportedCount) -> None:
        self._reports.append(report)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._reports = []
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def report_on(self, returned: Any) -> ReportedCount | None:
        """A sum that the objective has worked on further has a count that is not known here."""
        reports, self._reports = self._reports, []
        for report in reports:
            if report.total is not returned:
                report.require_as_expected()
        return next((each for each in reports if each.total is returned), None)


_current: ContextVar[Recount | None] = ContextVar("recount", default=None)
current_recount = _current.get


class Correction:
    def __init__(self, trained: Trained, count: Callable[[Any], Terms]) -> None:
        self._trained, self._count = trained, count
        self.has_reports = False
        self.differences: Terms = {}  # of the true counts from those that `count` gave
        self._latest: tuple[Any, Terms] | None = None
        self._had_gradients: Tensor | None = None

    def counts(self, batch: Any) -> Terms:
        """The true ones, right after that micro-batch's forward pass."""
        if self._latest is not None and self._latest[0] is batch:
            return self._latest[1]
        return self._count(batch)

    def note(self, batch: Any, sums: Terms, report: ReportedCount | None) -> None:
        self._latest = None
        if report is not None and not self.has_reports:
            self.has_reports, self._had_gradients = True, self._trained.has_gradients()
        if report is None or report.is_seen_to_agree:
            return
        if not self.differences:
            self._trained.follow(sums)
        (name,) = sums
        given = self._count(batch)[name]
        true, expected = (as_terms(n, given.device)[name] for n in (report.count, report.expected))
        # An objective that brings a count of its own means that one.
        self._latest = batch, {name: torch.where(given == expected, true, given)}
        self.differences = add_terms([self.differences, self._latest[1], {name: -given}])

    def avoid_a_weight_of_zero(self, divisors: Terms) -> None:
        """There may be targets where none were expected. In place, as the loop has this dict."""
        if self.differences:
            divisors.update({name: _or_one(count) for name, count in divisors.items()})

    def factor(self, expected: Tensor, true: Tensor) -> Tensor:
        factor = torch.where(true == 0, 1.0, _or_one(expected) / true)
        if self._had_gradients is not None and self._had_gradients.to(true.device) & (factor != 1):
            raise ValueError(
                "The model's loss has another count than was expected, and correcting for that "
                "would also scale the gradients that were there before. Clear them before a window."
            )
        return factor


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count == 0, 1.0, count)
