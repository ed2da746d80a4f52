"""Turns off dropout and compilation, and notes the layers in which rows meet."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .patches import Function, argument, around, with_argument
from .position import position
from .settings import mark

_DROPPING_LAYER = re.compile(r"Drop(Path|Connect|Block)|StochasticDepth")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def install() -> None:
    around(F, *_DROPOUTS, "feature_alpha_dropout")(_at_rate_zero(1, "p"))
    around(torch, "dropout")(_at_rate_zero(1, "p"))
    around(F, "scaled_dot_product_attention")(_at_rate_zero(4, "dropout_p"))
    around(torch, "compile")(uncompiled)
    around(torch.jit, "script")(_unscripted)
    around(F, "batch_norm")(_note_batch_norm)
    around(nn.SyncBatchNorm, "forward")(_note_synced_batch_norm)
    for owner in (torch, Tensor):
        around(owner, "topk")(_note_routing)


def switch_off_dropping_layers(model: nn.Module) -> None:
    """Those that do not go through the functions above. Not eval(), which would hide BatchNorm."""
    for module in model.modules():
        if _DROPPING_LAYER.search(type(module).__name__) and not list(module.parameters()):
            if module.training:
                mark("off-dropout")
            module.training = False
        elif isinstance(module, nn.RNNBase) and module.dropout:
            mark("off-dropout")
            module.dropout = 0.0


def _at_rate_zero(place: int, name: str) -> Function:
    def call(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        if argument(args, kwargs, place, name, name == "p") and torch.is_grad_enabled():
            mark("off-dropout")
        args, kwargs = with_argument(args, kwargs, place, name, 0.0)
        return original(*args, **kwargs)

    return call


def uncompiled(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Still torch's wrapper, since scripts reach through it for `_orig_mod`."""
    if kwargs.get("disable") or not hasattr(torch.compiler, "set_stance"):
        return original(*args, **{**kwargs, "disable": True})
    if isinstance(argument(args, kwargs, 0, "model", None), nn.Module):
        mark("off-compile")
    torch.compiler.set_stance("force_eager")
    return original(
        *args[:1], **{name: kwargs[name] for name in kwargs.keys() & {"model"}}, backend="eager"
    )


def _unscripted(original: Function, obj: Any, *args: Any, **kwargs: Any) -> Any:
    return obj  # TorchScript cannot compile the probe's replacements, and would bypass them


def _note_batch_norm(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    if argument(args, kwargs, 5, "training", False) and position.in_forward:
        mark("saw-batch_norm")
    return original(*args, **kwargs)


def _note_synced_batch_norm(original: Function, layer: nn.Module, *args: Any) -> Tensor:
    if layer.training:
        mark("saw-batch_norm")
    return original(layer, *args)


def _note_routing(original: Function, *args: Any, **kwargs: Any) -> Any:
    if position.in_forward and argument(args, kwargs, 0, "input", None).requires_grad:
        mark("saw-routing")
    return original(*args, **kwargs)
