"""When the attention mask can be left out, which lets attention take its causal kernel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls.language_model import probe
from accum_impls.objective import IGNORE_INDEX

_MASK = "attention_mask"
# With others, such as position_ids, a missing mask can mean packed rows.
_HARMLESS_INPUTS = {"input_ids", _MASK, "use_cache"}


def without_mask(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != _MASK}


def only_trails(mask: Tensor, labels: Tensor) -> bool:
    """Whether no target is predicted from padding, or from after any. It never waits for a GPU."""
    if not (mask.is_cpu and labels.is_cpu and mask.shape == labels.shape):
        return False
    is_unbroken = (mask == 1).cumprod(dim=1).bool()
    return bool((is_unbroken[:, :-1] | (labels[:, 1:] == IGNORE_INDEX)).all())


def never_looks_ahead(model: nn.Module, sample: dict[str, Any]) -> bool:
    """Whether the model says that its attention is causal, and a trial bears that out."""
    claims = {each.is_causal for each in model.modules() if hasattr(each, "is_causal")}
    mask, ids = sample.get(_MASK), sample.get("input_ids")
    if claims != {True} or sample.keys() - _HARMLESS_INPUTS:
        return False
    if mask is None or ids is None or ids.is_meta or mask.shape != ids.shape:
        return False
    half = ids.shape[1] // 2
    padded, other_ids = mask.clone(), ids.clone()
    padded[:, half:], other_ids[:, half:] = 0, (ids[:, half:] == 0).to(ids.dtype)
    bare = without_mask(sample)
    trials = (sample | {_MASK: padded}, bare, bare | {"input_ids": other_ids})
    try:
        masked, unmasked, changed = (probe.hidden_of(model, each)[:, :half] for each in trials)
    except (TypeError, ValueError, AttributeError):  # it insists on a mask
        return False
    is_causal = torch.equal(unmasked, changed)
    return is_causal and not probe.differ(masked, unmasked, 64 * torch.finfo(masked.dtype).eps)
