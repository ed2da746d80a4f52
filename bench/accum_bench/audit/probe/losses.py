"""Labels each loss, sum and mean as it is computed, and reads a loss's terms before backward."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fingerprints import fingerprint
from .forwards import on_gradient
from .patches import Function, argument, around
from .position import frames_of_the_script, position
from .precision import widened
from .shared import term_weights

_WITH_TARGETS = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_WITH_CLASSES = ("cross_entropy", "nll_loss")
_OTHERS = (
    *("cosine_embedding_loss", "ctc_loss", "gaussian_nll_loss", "hinge_embedding_loss", "kl_div"),
    *("margin_ranking_loss", "multilabel_soft_margin_loss", "poisson_nll_loss"),
    *("soft_margin_loss", "triplet_margin_loss"),
)
_MOST_NAMED = 8


def install() -> None:
    for name in (*_WITH_TARGETS, *_WITH_CLASSES, *_OTHERS):
        around(F, name)(_labelling(name, inspect.signature(getattr(F, name))))
    for owner in (torch, Tensor):
        around(owner, "sum", "mean")(_reduce)


def read_terms(loss: Tensor) -> list[dict[str, Any]]:
    """Each reading's own fields, so that its weight arrives in them during backward."""
    if type(loss) is not Tensor or loss.numel() != 1:
        return []
    try:
        terms = term_weights.labelled_terms(loss)
        found = term_weights.read(terms)
        names = _names_of_terms() if 1 < len(terms) <= _MOST_NAMED else {}
    except (RuntimeError, AttributeError):  # a freed graph, or a node that keeps other fields
        return []
    for number, reading in enumerate(found):
        vars(reading)["name"] = names.get(terms[number].node, "")
    return [vars(each) for each in found]


def _names_of_terms() -> dict[Any, str]:
    """The script's variables that hold one term each."""
    names: dict[Any, str] = {}
    for frame in frames_of_the_script():
        for name, value in list(frame.f_locals.items()):
            if type(value) is Tensor and value.grad_fn is not None and not value.dim():
                try:
                    terms = term_weights.labelled_terms(value)
                except RuntimeError:  # of an earlier pass
                    continue
                if len(terms) == 1:
                    names.setdefault(terms[0].node, name)
    return names


def _source() -> str:
    frame = next(frames_of_the_script(), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _is_watched(result: Any) -> bool:
    return position.is_watched and type(result) is Tensor and result.requires_grad


def _reduce(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    result = original(*args, **kwargs)
    if _is_watched(result) and not result.dim() and not result.is_complex():
        items = argument(args, kwargs, 0, "input", None)
        if items.layout == torch.strided and not items.is_nested:
            term_weights.label_reduction(result, original.__name__, items, _source())
    return result


def _labelling(name: str, signature: inspect.Signature) -> Function:
    def call(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = tuple(map(widened, args)), {key: widened(v) for key, v in kwargs.items()}
        loss = original(*args, **kwargs)
        if _is_watched(loss):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            if given.get("size_average") is False:
                given["reduction"] = "sum"
            term_weights.label_loss(loss, name, given, _source())
            if name not in _OTHERS:
                on_gradient([loss], "targets", fingerprint([_targets(name, given)]))
        return loss

    return call


def _targets(name: str, given: dict[str, Any]) -> tuple[str, Tensor]:
    target = given["target"]
    if name in _WITH_CLASSES and not target.is_floating_point():
        return "labels", target[target != given["ignore_index"]]
    return name, target
