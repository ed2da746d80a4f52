"""What is under examination, and the conditions under which its model is run."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._objective import Objective
from accum_impls._torch import uncompiled
from accum_impls.verify import _policy
from accum_impls.verify._comparison import Comparison
from accum_impls.verify._control_group import ControlGroup
from accum_impls.verify._errors import NOT_THE_COPY, NotFiniteError, UnusableError, blaming, quote
from accum_impls.verify._layout import Layout
from accum_impls.verify._model.copies import copy_of, copy_of_batch, wide_dtype
from accum_impls.verify._model.float64 import Widening, counting_in_float64, double
from accum_impls.verify._model.interception import Call, Interception
from accum_impls.verify._model.nudge import nudged
from accum_impls.verify._model.outside_tensors import WithOutside, lending
from accum_impls.verify._model.randomness import reseed, switch_off_dropout, without_dropout
from accum_impls.verify._oracle import FullBatch, Loss, in_parts, oracle_of
from accum_impls.verify._precision import Precision, coarsest
from accum_impls.verify._signatures import Strategy, counts_in, sums_in

Reference = Callable[[Any, Any], Tensor]

_WORTH_COLLECTING = 10**6  # parameters


def times(factor: float, loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    value = loss(model, batch)
    if isinstance(value, Mapping):
        return {name: factor * each for name, each in value.items()}
    return factor * value


@dataclass(frozen=True)
class Subject:
    strategy: Strategy
    model: nn.Module
    objective: Objective
    control: ControlGroup
    wrap: Callable[[nn.Module], nn.Module | None] | None = None
    reference: Reference | None = None
    autocast: Precision = "fp32"  # "bf16" or "fp16" if it is on
    autocast_around_window: bool = False  # and not around each forward pass
    with_scaler: bool = False
    epsilon_at: float | None = None  # the smallest count, if an epsilon beside it is to pass
    nudge: float = 0  # how far its copies are from the given weights
    # What `check` finds out by trying the model.
    outside: tuple[Tensor, ...] = ()  # trained, and not in the model
    outside_buffers: tuple[Tensor, ...] = ()
    outside_frozen: tuple[Tensor, ...] = ()  # such as a teacher's weights
    is_random: bool = False
    without_float64: Precision | None = None  # the precision that has to serve instead

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def trained(self) -> list[Tensor]:
        return [*(each for each in self.model.parameters() if each.requires_grad), *self.outside]

    @property
    def weight_precision(self) -> Precision:
        return coarsest(each.dtype for each in self.trained)

    @property
    def noise(self) -> float:
        """The relative difference that rounding alone can make when logic is judged."""
        return _policy.noise_in(self.without_float64 or "fp64")

    def judge(self, comparison: Comparison) -> _policy.Ruling:
        """On the logic alone."""
        if self.without_float64:
            return "inconclusive" if comparison.is_within(self.noise, self.noise) else "fail"
        is_wide = self.weight_precision == "fp64"
        if self.epsilon_at and _policy.is_only_an_epsilon(
            comparison, self.epsilon_at, is_float64_model=is_wide
        ):
            return "pass"
        worst = _policy.worst_error(comparison)
        return _policy.judge_logic(comparison.error, worst, is_float64_model=is_wide).verdict

    def counts(self, batches: list[Any]) -> dict[str, float]:
        total: Counter[str] = Counter()
        count = counting_in_float64(self.objective.count)
        for batch in batches:
            total.update(counts_in(count(copy_of_batch(batch, float64=True))))
        return dict(total)

    def with_loss_times(self, factor: float) -> "Subject":
        objective = Objective(partial(times, factor, self.objective.loss), self.objective.count)
        reference = self.reference and partial(times, factor, self.reference)
        return replace(self, objective=objective, reference=reference)

    def for_logic(self) -> "Twin":
        return Twin(self, None if self.without_float64 else Widening())

    def as_it_is(self) -> "Twin":
        return Twin(self, None)


@dataclass
class Twin:
    """A copy of the model without dropout: in float64 if given a widening, or else as it is."""

    subject: Subject
    widening: Widening | None
    dtypes: set[torch.dtype] = field(default_factory=set)  # those it has computed in so far

    def __post_init__(self) -> None:
        original = self.subject.model
        if sum(each.numel() for each in original.parameters()) > _WORTH_COLLECTING:
            gc.collect()  # an earlier copy may be kept by a cycle, as under DDP
        self.model = switch_off_dropout((double if self.widening else copy_of)(original))
        self._originals = {id(each) for each in original.parameters()}
        self.trained = WithOutside(self.model, self.subject.outside)
        self._outside = [*self.subject.outside, *self.subject.outside_buffers]
        self._outside_values = [
            each.detach().to(wide_dtype(each) if self.widening else each.dtype, copy=True)
            for each in self._outside
        ]
        if self.subject.nudge:
            own = [each.data for each in self.model.parameters() if each.requires_grad]
            own += self._outside_values[: len(self.subject.outside)]
            values = nudged(self.subject.trained, self.subject.nudge)
            for weight, value in zip(own, values, strict=True):
                weight.copy_(value)
        self.autocast: Precision = "fp32" if self.widening else self.subject.autocast
        buffers = self.model.buffers() if self.subject.is_random else ()
        self._first_buffers = [(buffer, buffer.clone()) for buffer in buffers]

    @contextmanager
    def running(self) -> Iterator[None]:
        rewrites = without_dropout, self._refuse_the_original
        intercepting = self.widening.active if self.widening else Interception
        with self._in_use(), uncompiled(), intercepting(*rewrites) as mode:
            yield
            self.dtypes |= mode.dtypes

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(lending(self._outside, self._outside_values))
            frozen = self.subject.outside_frozen  # a strategy may move them, as it does an EMA
            stack.enter_context(lending(frozen, [each.detach().clone() for each in frozen]))
            stack.callback(torch.clear_autocast_cache)
            yield

    def own(self, batch: Any) -> Any:
        return copy_of_batch(batch, float64=self.widening is not None)

    def call(self, loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
        """One of the user's losses. A random one starts from the same state in every call."""
        if self.subject.is_random:
            reseed(0, self.subject.device)
            for buffer, first in self._first_buffers:
                buffer.data.copy_(first)
        if self.widening is None:
            return loss(model, batch)
        with self.widening.in_the_model():
            return loss(model, batch)

    def sums(self, batch: Any) -> dict[str, Tensor]:
        return sums_in(self.call(self.subject.objective.loss, self.model, self.own(batch)))

    def weighted(self, batch: Any, weights: dict[str, float]) -> Loss:
        """The sum over terms of weight × summed loss. Those with a weight of 0 are left out."""

        def loss(_: nn.Module) -> Tensor:
            sums = self.sums(batch)
            if not sums.keys() <= weights.keys():
                raise UnusableError(
                    f"The loss has the terms {sorted(sums)}, and the count {sorted(weights)}. "
                    "Return one value from both, or a count for each term."
                )
            used = [total.double() * weights[name] for name, total in sums.items() if weights[name]]
            return sum(used[1:], used[0]) if used else torch.zeros(())

        return loss

    def gradient(self, shares: list[Loss]) -> FullBatch:
        if self.widening:
            with self._in_use():
                result = oracle_of(self.trained, shares, self.widening)
            self.dtypes |= self.widening.dtypes
            return result
        with self.running():
            return in_parts(self.trained, shares, self.autocast, scaled=self.subject.with_scaler)

    def summed_over(self, batches: list[Any]) -> FullBatch:
        """The objective's right answer for these batches together."""
        totals = self.subject.counts(batches)
        weights = {name: 1 / total if total else 0.0 for name, total in totals.items()}
        return self.gradient([self.weighted(batch, weights) for batch in batches])

    def full_batch(self, layout: Layout) -> FullBatch:
        if not self.subject.nudge:
            with blaming("On the whole batch, the loss"):
                return self._full_batch(layout)
        try:
            result = self._full_batch(layout)
        except Exception as error:  # as a distribution does for a parameter out of its range
            raise NotFiniteError(f"With other weights the loss raised {quote(error)}") from error
        if not all(each.isfinite().all() for each in result.gradient.values()):
            raise NotFiniteError("With other weights the full batch's gradient is not finite.")
        return result

    def _refuse_the_original(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        """Through the user's optimizer, a strategy would clear the wrong model's gradients."""
        if _torch.is_reading_grad(func) and id(args[0]) in self._originals:
            raise UnusableError(NOT_THE_COPY)
        return func, args, kwargs

    def _full_batch(self, layout: Layout) -> FullBatch:
        if self.subject.reference is None:
            return self.summed_over(layout.parts)
        if len(layout.parts) == 1:
            return self.gradient([partial(self._referenced, layout.parts[0], 1.0)])
        counts = [sum(self.subject.counts([part]).values()) for part in layout.parts]
        shares = zip(layout.parts, counts, strict=True)
        return self.gradient(
            [partial(self._referenced, part, n / sum(counts)) for part, n in shares if n]
            or [lambda _: torch.zeros(())]
        )

    def _referenced(self, batch: Any, share: float, _: nn.Module) -> Tensor:
        assert self.subject.reference is not None
        terms = sums_in(self.call(self.subject.reference, self.model, self.own(batch)))
        return share * torch.stack([each.double() for each in terms.values()]).sum()
