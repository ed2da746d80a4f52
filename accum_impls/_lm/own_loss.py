"""A model's own loss as a sum: its mean × what it divided by, or else a refusal."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accum_impls._batches.trimming import trim_of, width_of
from accum_impls._core.recount import Recount, ReportedCount
from accum_impls._core.terms import ONLY_TERM, as_terms
from accum_impls._lm.additivity import Additivity, is_the_plain_mean
from accum_impls._lm.denominator import (
    Denominator,
    Sizes,
    denominator_of,
    guard_against_no_targets,
    is_a_lone_cross_entropy,
)
from accum_impls._lm.forward import Output
from accum_impls._lm.labels import COUNTS, count_targets, labels_of
from accum_impls._lm.opaque_loss import Count
from accum_impls._loss_graph.reductions import Term, target_count, terms_of

STATED_COUNT = "num_items_in_batch"
ACCEPT = "causal_lm(per_micro_batch_statistics=True)"
_WAYS_FORWARD = (
    "For the full batch's gradient, use grad_cached where rows meet in the loss, or else write an "
    f"Objective with a count for each term. To accept each micro-batch's own, use {ACCEPT}."
)
_FOLLOWS_THE_BATCH = "that weighs or chooses its tokens in a way that follows the batch"
_GIVE_A_COUNT = (
    "The built-in strategies correct that by themselves. In a loop of your own, or under "
    "verify.check, pass causal_lm(count=...) a function of the batch that gives the model's count."
)


@dataclass
class OwnLoss:
    """Of one model in one window, or in one call outside any."""

    model_name: str
    count: Callable[[Any], Any]
    may_differ: bool
    window: Recount | None
    may_try_alone: bool  # under FSDP2, all ranks have to make a trial together
    _coefficients: tuple[float, ...] | None = None

    def as_a_sum(
        self,
        output: Output,
        terms: list[Term],
        batch: Mapping[str, Any],
        hidden_count: Callable[[], Count | None],
        additivity: Callable[[], Additivity | None],
    ) -> Tensor:
        """The two trials are made only for a loss whose graph does not tell enough."""
        expected = self.count(batch)
        if is_a_lone_cross_entropy(terms):
            found = Denominator(own := target_count(terms[0].node), (1,))
            # Labels that the model has masked itself may have been chosen by the batch.
            is_masked = self.may_try_alone and getattr(own, "is_cpu", True) and own < expected
            if is_masked and (tried := additivity()) is not None and not tried.holds:
                found = replace(found, obstacle=_FOLLOWS_THE_BATCH)
        else:
            is_opaque = any(each.is_opaque for each in terms)
            hidden = hidden_count() if is_opaque else None
            counts = [expected, *(count(batch) for count in COUNTS)]
            rows, width = labels_of(batch).shape
            found = denominator_of(terms, Sizes(rows, width, counts, hidden and hidden(batch)))
            if terms and not is_opaque and (tried := additivity()) is not None:
                found = _in_the_light_of(tried, found, output, batch, len(terms))
            guard_against_no_targets(terms)
        if _has_a_balance_loss(output, terms):
            self._refuse(batch, "adds a router's balance loss, a statistic of the whole batch")
        elif found.obstacle is not None:
            self._refuse(batch, f"has a loss {found.obstacle}")
        elif not self._has_steady_coefficients(found):
            self._refuse(batch, "weighs its loss by a number that follows the batch")
        count = expected if found.count is None else found.count
        total = _times(output.loss, count)
        self._report(ReportedCount(total, count, expected, _GIVE_A_COUNT), batch.get(STATED_COUNT))
        return total

    def _report(self, report: ReportedCount, stated: Any) -> None:
        if self.window is None:
            report.require_as_expected()
            return
        self.window.report(report)
        if stated is not None:
            self.window.checks.append(partial(_require_stated_count, stated, report.count))

    def _has_steady_coefficients(self, found: Denominator) -> bool:
        own, earlier = found.coefficients, self._coefficients
        if not own or own == earlier:
            return True
        if earlier is None and own == (1,):  # the usual case, which must not wait for a GPU
            self._coefficients = own
            return True
        if found.count == 0:
            return True
        earlier = self._coefficients = earlier or own
        is_close = partial(math.isclose, rel_tol=1e-6)
        return len(own) == len(earlier) and all(map(is_close, own, earlier))

    def _refuse(self, batch: Mapping[str, Any], cause: str) -> None:
        record = trim_of(batch)
        is_uncut = record is None or record.width == width_of(batch)
        is_the_full_batch = self.window is not None and self.window.is_one_batch and is_uncut
        if not (is_the_full_batch or self.may_differ):
            raise ValueError(
                f"{self.model_name} {cause}, so its micro-batches do not add up to the full batch. "
                f"{_WAYS_FORWARD}"
            )


def _times(mean: Tensor, count: Tensor | float) -> Tensor:
    """The mean over no targets may be NaN, and their sum is 0."""
    mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
    if not isinstance(count, Tensor) and count:
        return mean * count
    factor = as_terms(count, mean.device)[ONLY_TERM].to(mean.dtype)
    return torch.where(factor == 0, 0, mean) * factor


def _in_the_light_of(
    tried: Additivity, found: Denominator, output: Output, batch: Mapping[str, Any], terms: int
) -> Denominator:
    if tried.holds and found.obstacle is None:
        return replace(found, count=1) if found.may_be_rows and tried.counts_rows else found
    if tried.is_plain and terms == 1 and is_the_plain_mean(output, batch):
        count = count_targets(batch)
        if count == 0 and output.logits is not None and output.logits.requires_grad:
            output.logits.register_hook(torch.nan_to_num)  # its 0 ÷ 0 must not reach the weights
        return Denominator(count, (1,))
    return replace(found, obstacle=found.obstacle or _FOLLOWS_THE_BATCH)


def _has_a_balance_loss(output: Output, terms: list[Term]) -> bool:
    """By its name, since the graph does not show the statistics that it is weighted by."""
    if not isinstance(output.balance_loss, Tensor):
        return False
    nodes = {each.node for each in terms_of(output.balance_loss)}
    return any(each.node in nodes and not each.is_compiled for each in terms)


def _require_stated_count(stated: Any, *true: Any) -> None:
    """It may be that of the micro-batch, of the rank or of the whole window."""
    if not any(math.isclose(float(stated), float(each), rel_tol=1e-6) for each in true):
        raise ValueError(
            f"The batch's {STATED_COUNT} is {float(stated):g}, but the model's loss has "
            f"{float(true[-1]):g} targets in this window. Leave it out: the strategy counts them."
        )
