"""Corrects a window for the counts that its loss has reported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accum_impls._core.recount import ReportedCount
from accum_impls._core.terms import Terms, add_terms, as_terms
from accum_impls._core.trained_tensors import Trained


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
