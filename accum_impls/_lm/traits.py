"""What a model allows a pass to leave out, as its structure and its trials show."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from accum_impls import _torch
from accum_impls._batches.packs import Pack
from accum_impls._core.parallel import fsdp2_modules, unwrap
from accum_impls._core.rope import length_dependent_ropes
from accum_impls._lm import padding, shortcuts, trial_passes
from accum_impls._lm.model_io import without_labels
from accum_impls._lm.row_isolation import Packability, packability_of, sample_inputs

_NEEDS_PADDING = "computes otherwise on a row without its padding"
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class Traits:
    """Of one model in one window. What needs a trial is remembered beyond that."""

    def __init__(self, model: nn.Module, chunked_head: bool) -> None:
        self._model, self._inner, self._chunked_head = model, unwrap(model), chunked_head
        self._answers = trial_passes.Answers(self._inner)
        self.name = type(self._inner).__name__
        self.obstacle_to_chunking = shortcuts.obstacle_to_chunking(model)
        self.is_sharded = bool(fsdp2_modules(self._inner.modules()))

    @cached_property
    def has_compiled_parts(self) -> bool:
        return any(map(_torch.is_compiled, self._model.modules()))

    @cached_property
    def observes_padding(self) -> bool:
        return shortcuts.observes_padding(self._model)

    def tried(self, trial: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        question = trial, "shift_labels" in inputs
        return self._answers.to(question, partial(trial_passes.or_none, trial, self._inner, inputs))

    def never_looks_ahead(self, inputs: dict[str, Any], shape: torch.Size) -> bool:
        trial = partial(padding.never_looks_ahead, self._inner, without_labels(inputs), shape)
        return self._answers.to("causal", trial)

    def ignores_padding(
        self, inputs: Callable[[], dict[str, Any]], shape: torch.Size, width: int
    ) -> bool | None:
        def trial() -> bool | None:
            if length_dependent_ropes(self._inner):  # the window sees to those
                return True
            given, defers = without_labels(inputs()), self.obstacle_to_chunking is None
            return padding.ignores_padding(self._inner, given, shape, width, defers)

        return self._answers.to("padding", trial)

    def packability(self, width: int) -> Packability:
        """Under FSDP2 it also makes the trials of a padded batch, which another rank may have."""

        def trial() -> Packability:
            inputs = sample_inputs(self._inner)
            ignores_padding = self.ignores_padding(lambda: inputs, inputs["labels"].shape, width)
            if self.is_sharded and self._chunked_head and self.obstacle_to_chunking is None:
                self.never_looks_ahead(inputs, inputs["labels"].shape)
            if ignores_padding is False:
                return Packability(_NEEDS_PADDING)
            return packability_of(self._inner)

        return self._answers.to(self._packing_question, trial)

    def stop_packing(self, obstacle: str) -> None:
        self._answers.change(self._packing_question, Packability(obstacle))

    def takes(self, pack: Pack) -> bool:
        obstacle = self.packability(pack.full_width).obstacle_to(pack)
        if obstacle == _NEEDS_PADDING and pack.origin and None in pack.origin.trim.fillers.values():
            raise ValueError(
                f"{self.name} {obstacle}, and pack() cannot make that padding again, since it "
                "held several values. Cut the batch with split()."
            )
        if obstacle:
            self.warn(f"runs its rows unpacked, since it {obstacle}")
        return obstacle is None

    def warn(self, what: str) -> None:
        if what not in _warned.setdefault(self._inner, set()):
            _warned[self._inner].add(what)
            warnings.warn(f"causal_lm: {self.name} {what}. It stays exact.", stacklevel=2)

    @cached_property
    def _packing_question(self) -> tuple[Any, ...]:
        """A hook that comes after the trial may mix the rows.

        Under FSDP2 one rank must not make a trial alone. The window itself hooks rotary embeddings.
        """
        ropes = length_dependent_ropes(self._inner)
        hooks = (
            (name, len(_torch.forward_hooks(module, before=is_before)))
            for name, module in self._inner.named_modules()
            for is_before in ((False,) if isinstance(module, nn.Embedding) else (True, False))
            if name and module not in ropes and not self.is_sharded
        )
        return "packing", *(each for each in hooks if each[1])
