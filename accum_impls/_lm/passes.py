"""A micro-batch's summed loss, by the cheapest pass that gives the model's own."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._batches.trimming import trim_of, untrimmed, width_of
from accum_impls._core.parallel import fsdp2_modules, input_device, unwrap
from accum_impls._core.recount import Recount, current_recount
from accum_impls._core.rope import length_dependent_ropes
from accum_impls._lm import opaque_loss, padding, shortcuts, trial_passes
from accum_impls._lm.additivity import additivity_of
from accum_impls._lm.forward import TARGETS, Output, with_all_logits, with_chunked_head
from accum_impls._lm.labels import count_targets, labels_of
from accum_impls._lm.model_io import accepts, to_device
from accum_impls._lm.own_loss import ACCEPT, STATED_COUNT, OwnLoss
from accum_impls._loss_graph.reductions import terms_of

_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    chunked_head: bool
    count: Callable[[Any], Any]
    per_micro_batch_statistics: bool


def summed_loss(model: nn.Module, batch: Mapping[str, Any], options: Options) -> Tensor:
    window = current_recount()
    notes = {} if window is None else window.notes
    if (model, options) not in notes:
        notes[model, options] = _Passes(model, options, window)
    return notes[model, options].summed_loss(batch)


class _Passes:
    """A model is looked over once a window, and its loss is read on every pass."""

    def __init__(self, model: nn.Module, options: Options, window: Recount | None) -> None:
        self._model, self._inner, self._options = model, unwrap(model), options
        self._others = [] if window is None else window.micro_batches
        self._device, self._answers = input_device(self._inner), trial_passes.Answers(self._inner)
        self._takes_labels = accepts(self._inner, "labels")
        self._obstacle = shortcuts.obstacle_to_chunking(model)
        self._is_compiled = shortcuts.compiles_its_loss(model)
        self._is_sharded = bool(fsdp2_modules(self._inner.modules()))
        may_differ = options.per_micro_batch_statistics
        self._own = OwnLoss(self._name, options.count, may_differ, window, not self._is_sharded)

    def summed_loss(self, batch: Mapping[str, Any]) -> Tensor:
        labels_of(batch)
        batch = self._with_needed_padding(batch)
        inputs = self._inputs(batch)
        is_eager = self._is_compiled and self._count_when_compiled(inputs) is None
        if is_eager:
            self._warn("runs uncompiled, since its compiled loss does not show what it divides by")
        with _torch.uncompiled() if is_eager else nullcontext():
            output = self._forward(inputs, batch)
        if not output.is_own:
            return output.loss
        terms = terms_of(output.loss)
        by_trial = partial(self._count_of_a_kernel, inputs)
        if any(each.is_compiled for each in terms) and not is_eager:
            self._is_compiled, by_trial = True, partial(self._count_when_compiled, inputs)
            if by_trial() is None:
                del output, terms  # only its loss function is compiled, which shows no earlier
                return self.summed_loss(batch)
        additivity = partial(self._tried, additivity_of, inputs)
        return self._own.as_a_sum(output, terms, batch, by_trial, additivity)

    def _count_when_compiled(self, inputs: dict[str, Any]) -> opaque_loss.Count | None:
        if not self._takes_labels:
            return self._options.count
        found = self._tried(opaque_loss.count_when_compiled, inputs)
        return found or (self._options.count if self._options.per_micro_batch_statistics else None)

    def _count_of_a_kernel(self, inputs: dict[str, Any]) -> opaque_loss.Count | None:
        if self._options.count is not count_targets:  # the user has said it
            return self._options.count
        return self._tried(opaque_loss.count_of_a_kernel, inputs)

    def _tried(self, trial: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        question = trial, "shift_labels" in inputs
        return self._answers.to(question, partial(trial_passes.or_none, trial, self._inner, inputs))

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        # The stated count is one for the whole batch, where the window has to divide by its own.
        left_out = (STATED_COUNT,) if self._takes_labels else (STATED_COUNT, *TARGETS)
        inputs = {n: to_device(self._device, v) for n, v in batch.items() if n not in left_out}
        for name in TARGETS:
            if inputs.get(name) is None:
                inputs.pop(name, None)
            elif inputs[name] is batch[name]:
                inputs[name] = inputs[name].clone()  # a model may mask them in place
        config = getattr(self._inner, "config", None)
        if hasattr(config, "use_cache") and accepts(self._inner, "use_cache"):
            inputs.setdefault("use_cache", False)
        return inputs

    def _forward(self, inputs: dict[str, Any], batch: Mapping[str, Any]) -> Output:
        if not self._options.chunked_head:
            return with_all_logits(self._model, inputs, batch)
        if self._obstacle is not None:
            self._warn(f"falls back to all its logits, since it {self._obstacle}")
            return with_all_logits(self._model, inputs, batch)
        trial = partial(self._never_looks_ahead, inputs, labels_of(batch).shape)
        is_causal = self._answers.to("causal", trial)
        if is_causal and not self._observes_padding and padding.only_trails(batch, _bare(inputs)):
            inputs = padding.without_mask(inputs)
        output = with_chunked_head(self._model, inputs, batch)
        if output.needed_logits_for is not None:
            self._warn(
                f"falls back to all its logits, since it needs them for {output.needed_logits_for}"
            )
        return output

    def _never_looks_ahead(self, inputs: dict[str, Any], shape: torch.Size) -> bool:
        return padding.never_looks_ahead(self._inner, _bare(inputs), shape)

    @cached_property
    def _observes_padding(self) -> bool:
        return shortcuts.observes_padding(self._model)

    @cached_property
    def _widest(self) -> int:
        return max((width_of(each) or 0 for each in self._others), default=0)

    def _with_needed_padding(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Some models compute otherwise on a row that has lost its padding."""
        if batch.get(padding.MASK) is None:
            return batch
        shape, record = labels_of(batch).shape, trim_of(batch)
        width = max(shape[1], self._widest) if record is None else record.width

        def trial() -> bool | None:
            if length_dependent_ropes(self._inner):  # the window sees to those
                return True
            inputs, defers = _bare(self._inputs(batch)), self._obstacle is None
            return padding.ignores_padding(self._inner, inputs, shape, width, defers)

        # Under FSDP2 all ranks have to make the trial, whatever their widths.
        if record is None and shape[1] == width and not self._is_sharded:
            return batch
        ignores = self._answers.to("padding", trial)
        if ignores or shape[1] == width:
            return batch
        if (restored := untrimmed(batch)) is not None:
            self._warn("gets its padding back, since it may compute otherwise without it")
            return restored
        if ignores is None or self._options.per_micro_batch_statistics:
            return batch
        raise ValueError(
            f"{self._name} computes otherwise on a row with less padding, so micro-batches of "
            "different widths cannot add up to one batch. Pad the whole batch, and cut it with "
            f"split(). To accept each micro-batch's own width, use {ACCEPT}."
        )

    def _warn(self, what: str) -> None:
        if what not in _warned.setdefault(self._inner, set()):
            _warned[self._inner].add(what)
            warnings.warn(f"causal_lm: {self._name} {what}. It stays exact.", stacklevel=2)

    @property
    def _name(self) -> str:
        return type(self._inner).__name__


def _bare(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}
