"""A micro-batch's summed loss, by the cheapest pass that gives the model's own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._batches.packing import unpack
from accum_impls._batches.packs import Pack, read_pack
from accum_impls._batches.trimming import trim_of, untrimmed, width_of
from accum_impls._core.parallel import Ranks, input_device, unwrap
from accum_impls._core.recount import Recount, current_recount
from accum_impls._lm import opaque_loss, padding, shortcuts
from accum_impls._lm.additivity import additivity_of
from accum_impls._lm.compiled_head import head_may_run_outside, with_the_head_outside
from accum_impls._lm.forward import TARGETS, Output, with_all_logits, with_chunked_head
from accum_impls._lm.labels import count_targets, labels_of, next_tokens
from accum_impls._lm.model_io import accepts, cache_switch, head_of, to_device, without_labels
from accum_impls._lm.own_loss import ACCEPT, STATED_COUNT, OwnLoss
from accum_impls._lm.packed_inputs import in_few_shapes, keeping_rows_apart
from accum_impls._lm.predictions import are_wanted, note_predictions
from accum_impls._lm.row_attention import kernels_for
from accum_impls._lm.traits import Traits
from accum_impls._loss_graph.reductions import terms_of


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


def runnable(model: nn.Module, batches: list[Any], ranks: Ranks, options: Options) -> list[Any]:
    """The same rows, with the packs that this model cannot run cut into padded micro-batches."""
    packs = [read_pack(each) for each in batches]
    is_any_packed = any(packs)
    if ranks.is_sharded:  # all ranks have to make the trials
        is_any_packed = bool(ranks.highest([is_any_packed])[0])
    if not is_any_packed:
        return batches
    traits = Traits(model, options.chunked_head)
    traits.packability(max((each.full_width for each in packs if each), default=0))
    stuck = [each if each is None or not traits.takes(each) else None for each in packs]
    kept = [batch for batch, pack in zip(batches, stuck, strict=True) if pack is None]
    return [*unpack([*filter(None, stuck)]), *kept]


class _Passes:
    """A model is looked over once a window, and its loss is read on every pass."""

    def __init__(self, model: nn.Module, options: Options, window: Recount | None) -> None:
        self._model, self._inner, self._options = model, unwrap(model), options
        self._others = [] if window is None else window.micro_batches
        self._device, self._traits = input_device(self._inner), Traits(model, options.chunked_head)
        self._takes_labels = accepts(self._inner, "labels")
        self._is_compiled = self._compiles_its_head = shortcuts.compiles_its_loss(model)
        may_differ = options.per_micro_batch_statistics
        self._own = OwnLoss(
            self._traits.name, options.count, may_differ, window, not self._traits.is_sharded
        )

    def summed_loss(self, given: Mapping[str, Any]) -> Tensor:
        labels_of(given)
        pack = read_pack(given)
        if pack is not None and not self._traits.takes(pack):
            given, pack = pack.padded(), None
        with self._laid_out(given, pack) as (batch, inputs, further):
            is_eager = self._is_compiled and self._count_when_compiled(inputs) is None
            if is_eager:
                self._traits.warn(
                    "runs uncompiled, since its compiled loss does not show what it divides by"
                )
            with _torch.uncompiled() if is_eager else nullcontext():
                output = self._forward(inputs, batch, further)
        if not output.is_own:
            return output.loss
        terms = terms_of(output.loss)
        by_trial = partial(self._count_of_a_kernel, inputs)
        if any(each.is_compiled for each in terms) and not is_eager:
            self._is_compiled, by_trial = True, partial(self._count_when_compiled, inputs)
            if by_trial() is None:
                del output, terms  # only its loss function is compiled, which shows no earlier
                return self.summed_loss(given)
        elif pack is not None and terms and not opaque_loss.is_one_mean(terms):
            self._traits.stop_packing("has changed its loss since the trial")
            del output, terms
            return self.summed_loss(given)
        if are_wanted() and output.logits is not None and not output.entropies:
            note_predictions(output.logits, next_tokens(batch))
        additivity = partial(self._traits.tried, additivity_of, inputs)
        return self._own.as_a_sum(output, terms, batch, by_trial, additivity)

    @contextmanager
    def _laid_out(
        self, batch: Mapping[str, Any], pack: Pack | None
    ) -> Iterator[tuple[Mapping[str, Any], dict[str, Any], dict[str, Any]]]:
        """The batch as it runs, the model's inputs, and those that keep a pack's rows apart."""
        if pack is None:
            batch = self._with_needed_padding(batch)
            yield batch, self._inputs(batch), {}
            return
        found, lengths = self._traits.packability(pack.full_width), pack.lengths
        batch = found.as_it_runs(pack).tokens() | pack.shared
        # transformers takes a single token for a step of generation.
        if self._traits.has_compiled_parts or lengths == [1]:
            batch, lengths = in_few_shapes(batch, lengths)
        # With a cache, a row would attend to those before it.
        inputs = self._inputs(batch) | cache_switch(self._inner)
        kernels = kernels_for(self._device, found.head_widths)
        with keeping_rows_apart(
            found.route, lengths, self._device, kernels, self._traits.has_compiled_parts
        ) as (further, _):
            yield batch, inputs, further

    def _count_when_compiled(self, inputs: dict[str, Any]) -> opaque_loss.Count | None:
        if not self._takes_labels:
            return self._options.count
        found = self._traits.tried(opaque_loss.count_when_compiled, inputs)
        return found or (self._options.count if self._options.per_micro_batch_statistics else None)

    def _count_of_a_kernel(self, inputs: dict[str, Any]) -> opaque_loss.Count | None:
        if self._options.count is not count_targets:  # the user has said it
            return self._options.count
        return self._traits.tried(opaque_loss.count_of_a_kernel, inputs)

    def _inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        # The stated count is one for the whole batch, where the window has to divide by its own.
        left_out = (STATED_COUNT,) if self._takes_labels else (STATED_COUNT, *TARGETS)
        inputs = {n: to_device(self._device, v) for n, v in batch.items() if n not in left_out}
        for name in TARGETS:
            if inputs.get(name) is None:
                inputs.pop(name, None)
            elif inputs[name] is batch[name]:
                inputs[name] = inputs[name].clone()  # a model may mask them in place
        return cache_switch(self._inner) | inputs

    def _forward(
        self, inputs: dict[str, Any], batch: Mapping[str, Any], further: dict[str, Any]
    ) -> Output:
        if not self._options.chunked_head:
            return with_all_logits(self._model, inputs | further, batch)
        obstacle = self._traits.obstacle_to_chunking
        if obstacle is None and self._compiles_its_head:
            labelled = {"labels": labels_of(batch)} | inputs
            if not self._traits.tried(head_may_run_outside, labelled):
                obstacle = "is compiled as a whole, and needs them there"
        if obstacle is not None:
            self._traits.warn(f"falls back to all its logits, since it {obstacle}")
            return with_all_logits(self._model, inputs | further, batch)
        if not further and self._traits.never_looks_ahead(inputs, labels_of(batch).shape):
            may_drop_the_mask = padding.only_trails(batch, without_labels(inputs))
            if may_drop_the_mask and not self._traits.observes_padding:
                inputs = padding.without_mask(inputs)
        if self._compiles_its_head:
            return with_the_head_outside(self._model, head_of(self._inner), inputs | further, batch)
        output = with_chunked_head(self._model, inputs | further, batch)
        if output.needed_logits_for is not None:
            self._traits.warn(
                f"falls back to all its logits, since it needs them for {output.needed_logits_for}"
            )
        return output

    @cached_property
    def _widest(self) -> int:
        return max((width_of(each) or 0 for each in self._others), default=0)

    def _with_needed_padding(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Some models compute otherwise on a row that has lost its padding."""
        if batch.get(padding.MASK) is None:
            return batch
        shape, record = labels_of(batch).shape, trim_of(batch)
        width = max(shape[1], self._widest) if record is None else record.width
        # Under FSDP2 all ranks have to make the trial, whatever their widths.
        if record is None and shape[1] == width and not self._traits.is_sharded:
            return batch
        ignores = self._traits.ignores_padding(partial(self._inputs, batch), shape, width)
        if ignores or shape[1] == width:
            return batch
        if (restored := untrimmed(batch)) is not None:
            self._traits.warn("gets its padding back, since it may compute otherwise without it")
            return restored
        if ignores is None or self._options.per_micro_batch_statistics:
            return batch
        raise ValueError(
            f"{self._traits.name} computes otherwise on a row with less padding, so micro-batches "
            "of different widths cannot add up to one batch. Pad the whole batch, and cut it with "
            f"split(). To accept each micro-batch's own width, use {ACCEPT}."
        )
