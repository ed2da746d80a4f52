"""Notes each loss's targets, and the weight that a cross-entropy's sum gets in backward."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fingerprints import fingerprint
from .forwards import on_gradient
from .patching import Function, argument, around
from .position import position
from .precision import widened

_WITH_TARGETS = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_JOINS = ("AddBackward", "SubBackward")
_SCALINGS = ("MulBackward", "DivBackward", "NegBackward", "ToCopyBackward", "CloneBackward")


def install() -> None:
    around(F, *_WITH_TARGETS)(_with_targets)
    for name in ("cross_entropy", "nll_loss"):
        around(F, name)(_counting(inspect.signature(getattr(F, name))))


def terms_of(loss: Tensor) -> int:
    """How many losses were added up to make this one."""
    terms, nodes, seen = 0, [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if node.name().startswith((*_JOINS, *_SCALINGS)):
                nodes += [each for each, _ in node.next_functions]
            else:
                terms += 1
    return terms


def _with_targets(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = tuple(map(widened, args)), {name: widened(each) for name, each in kwargs.items()}
    loss = original(*args, **kwargs)
    if loss.requires_grad:
        target = argument(args, kwargs, 1, "target", None)
        on_gradient([loss], "targets", fingerprint([(original.__name__, target)]))
    return loss


def _counting(signature: inspect.Signature) -> Function:
    def call(original: Function, *args: Any, **kwargs: Any) -> Tensor:
        loss = original(*map(widened, args), **{name: widened(v) for name, v in kwargs.items()})
        if loss.requires_grad and type(loss) is Tensor:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            _watch(loss, given.arguments)
        return loss

    return call


def _watch(loss: Tensor, given: dict[str, Any]) -> None:
    target, logits = given["target"], given["input"]
    if (
        target.is_floating_point()
        or given["size_average"] is not None
        or given["reduce"] is not None
    ):
        on_gradient([loss], "targets", fingerprint([("soft targets", target)]))
        return
    counted = target != given["ignore_index"]
    on_gradient([loss], "targets", fingerprint([("labels", target[counted])]))
    shares = counted.double()
    if given["weight"] is not None:
        shares *= given["weight"].detach()[target.long() * counted]
    classes = logits.shape[1] if logits.dim() > 1 else len(logits)

    def arrive(gradient: Tensor) -> None:
        if position.running_pass is not None:
            count, weight = _count_and_weight(
                gradient.detach().double(), shares, given["reduction"]
            )
            entry = {"count": count, "weight": weight, "classes": classes}
            position.running_pass["cross_entropies"].append(entry)

    loss.register_hook(arrive)


def _count_and_weight(gradient: Tensor, shares: Tensor, reduction: str) -> tuple[float, Any]:
    """The weight is None where the targets do not all get the same."""
    if reduction == "none":
        used = (gradient != 0) & (shares != 0)
        count, weights = shares[used].sum().item(), gradient[used]
        if not count:
            return 0.0, 0.0
        is_even = torch.allclose(weights, weights[0], rtol=1e-6, atol=0)
        return count, weights[0].item() if is_even else None
    count = shares.sum().item()
    if not count:
        return 0.0, 0.0
    return count, gradient.item() / (count if reduction == "mean" else 1)
