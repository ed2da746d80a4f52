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

from torch import Tensor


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
