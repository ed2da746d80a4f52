"""Whether padding may be cut off, and whether its mask may then be left out."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls._batches.trimming import MASK
from accum_impls._core.autocast import matmul_dtype, rounding_bound
from accum_impls._lm import trial_passes
from accum_impls._lm.deferred_logits import deferring
from accum_impls._lm.labels import labels_of
from accum_impls._lm.model_io import accepts, head_of, logits_of, loss_of
from accum_impls._objective import IGNORE_INDEX

# With others, such as position_ids, a missing mask can mean packed rows.
_HARMLESS_INPUTS = {"input_ids", MASK, "use_cache"}
_TOKENS = 8


@dataclass(frozen=True)
class Outcome:
    features: Tensor  # what went into the head or came out of it, for some tokens
    loss: Tensor | None
    bound: float

    def gap_to(self, other: "Outcome") -> float:
        """By the median position, since in 16 bits a router may choose otherwise for one."""
        gaps = (self.features - other.features).norm(dim=-1) / other.features.norm(dim=-1)
        return gaps.nan_to_num().median().item()

    def is_close_to(self, other: "Outcome") -> bool:
        if self.gap_to(other) > self.bound:
            return False
        if self.loss is None or other.loss is None:
            return True
        return not (self.loss - other.loss).abs() > self.bound * other.loss.abs()


def without_mask(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != MASK}


def only_trails(batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> bool:
    """Whether no label is on padding, or after any. It never waits for a GPU."""
    mask, labels = batch.get(MASK), labels_of(batch)
    if inputs.keys() - _HARMLESS_INPUTS or not isinstance(mask, Tensor):
        return False
    if not (mask.is_cpu and labels.is_cpu and mask.shape == labels.shape):
        return False
    return bool(((mask == 1).cumprod(dim=1).bool() | (labels == IGNORE_INDEX)).all())


def never_looks_ahead(model: nn.Module, inputs: Mapping[str, Any], shape: torch.Size) -> bool:
    """Whether the model says that its attention is causal, and a trial bears that out."""
    claims = {each.is_causal for each in model.modules() if hasattr(each, "is_causal")}
    sample = trial_passes.sample_of(inputs, shape, 2 * _TOKENS)
    sample = {name: value for name, value in sample.items() if name in _HARMLESS_INPUTS}
    ids = sample.get("input_ids")
    if claims != {True} or ids is None or ids.is_meta:
        return False
    padded, other_ids = torch.ones_like(ids), ids.clone()
    padded[:, _TOKENS:], other_ids[:, _TOKENS:] = 0, (ids[:, _TOKENS:] == 0).to(ids.dtype)
    bare = without_mask(sample)
    given = (bare | {MASK: padded}, bare, bare | {"input_ids": other_ids})
    masked, unmasked, changed = (outcome_of(model, each, slice(_TOKENS), True) for each in given)
    if masked is None or unmasked is None or changed is None:  # it insists on a mask
        return False
    return torch.equal(unmasked.features, changed.features) and masked.is_close_to(unmasked)


def ignores_padding(
    model: nn.Module, inputs: Mapping[str, Any], shape: torch.Size, width: int, defers: bool
) -> bool | None:
    """Whether a few tokens get the same with padding up to `width`. None if it cannot be tried."""
    tokens = max(2, min(_TOKENS, width // 2))
    long = trial_passes.sample_of(inputs, shape, max(width, tokens + 1))
    if MASK not in long or long[MASK].is_meta:
        return None
    long[MASK][:, tokens:] = 0
    if "input_ids" in long and accepts(model, "labels"):
        long["labels"] = long["input_ids"].masked_fill(long[MASK] == 0, IGNORE_INDEX)
    short = {n: v[:, :tokens].clone() if getattr(v, "ndim", 0) > 1 else v for n, v in long.items()}
    padded, cut = (outcome_of(model, each, slice(tokens), defers) for each in (long, short))
    return None if padded is None or cut is None else cut.is_close_to(padded)


@torch.no_grad()
def outcome_of(
    model: nn.Module,
    inputs: dict[str, Any],
    tokens: slice = slice(None),
    defers: bool = False,
    in_eval_mode: bool = True,
) -> Outcome | None:
    head: Any = head_of(model)
    dtypes: list[torch.dtype] = []
    with ExitStack() as stack:
        calls = stack.enter_context(deferring(head)) if defers else []
        if isinstance(head, nn.Module):  # the model may turn autocast on itself
            note = head.register_forward_hook(lambda _, args, out: dtypes.extend(_dtypes(out)))
            stack.enter_context(note)
        output = trial_passes.or_none(trial_passes.run, model, inputs, in_eval_mode=in_eval_mode)
    if output is None:
        return None
    loss = loss_of(output)
    try:
        features = calls[0].hidden if calls else logits_of(output)
    except TypeError:  # given labels, a fused loss keeps the logits to itself
        if loss is None:
            return None
        features, dtypes = loss.view(1, 1, 1), [*dtypes, *_narrowest(model)]
    bound = rounding_bound([*dtypes, features.dtype], features.device)
    return Outcome(features.flatten(0, -2)[tokens].double(), loss, bound)


def _dtypes(output: Any) -> list[torch.dtype]:
    return [output.dtype] if isinstance(output, Tensor) else []


def _narrowest(model: nn.Module) -> list[torch.dtype]:
    return [matmul_dtype(each) for each in model.parameters()]
