"""How a transformers-style model is called, and how its answer is read."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_impls._containers import member


def accepts(model: nn.Module, argument: str) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == argument or each.kind is each.VAR_KEYWORD for each in parameters)


def cache_switch(model: nn.Module) -> dict[str, bool]:
    has_a_cache = hasattr(getattr(model, "config", None), "use_cache")
    return {"use_cache": False} if has_a_cache and accepts(model, "use_cache") else {}


def without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}


def head_of(model: nn.Module) -> nn.Module | None:
    find = getattr(model, "get_output_embeddings", None)
    head = find() if callable(find) else None
    return head if head is not None else getattr(model, "lm_head", None)


def logits_of(output: Any) -> Tensor:
    logits = output if isinstance(output, Tensor) else member(output, "logits")
    if logits is None and isinstance(output, tuple):
        logits = next((each for each in output if getattr(each, "ndim", 0) == 3), None)
    if logits is None:
        raise TypeError(f"causal_lm() found no logits in the model's {type(output).__name__}.")
    return logits


def loss_of(output: Any) -> Tensor | None:
    loss = member(output, "loss")
    if loss is None and isinstance(output, tuple) and getattr(output[0], "ndim", None) == 0:
        return output[0]
    return loss


def balance_loss_of(output: Any) -> Any:
    return member(output, "aux_loss")


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def to_device(device: torch.device, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, non_blocking=device.type != "cpu")
