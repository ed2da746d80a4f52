"""Finds the weight of each target in a cross-entropy that is one autograd Function.

Its graph shows neither its targets nor whether it divides. So one target's gradient is worked out
here from the arguments, and is held against the one that the Function hands back.
"""

import contextlib
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from .. import _torch
from .._torch import Node
from .patches import Function

SPECIMEN = "accum_impls.specimen"
_WORDS_AT_ONCE = 4096
_other_kinds: WeakSet[type] = WeakSet()  # that give no loss, or one that can be read


@dataclass
class Specimen:
    """One for each way in which the Function may pair rows with targets: as given, or shifted."""

    input: int  # among the node's
    row: int
    gradient: Tensor
    targets: int
    divisors: list[float]  # that the Function may have used


def applying(original: Function, kind: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `Function.apply`. A kernel may overwrite its logits, so they are read first."""
    if torch.compiler.is_compiling() or kind in _other_kinds or not torch.is_grad_enabled():
        return original(kind, *args, **kwargs)
    specimens = []
    with contextlib.suppress(RuntimeError):  # its arguments only look like those of a loss
        specimens = _specimens(args, [each for each in args if isinstance(each, Tensor)])
    result = original(kind, *args, **kwargs)
    loss = result[0] if isinstance(result, tuple) and result else result
    node: Node = getattr(loss, "grad_fn", None)
    if node is not None:
        if loss.numel() > 1 or hasattr(node, "summed_targets"):
            _other_kinds.add(kind)
        else:
            node.metadata[SPECIMEN] = specimens
    return result


def divisor_of(specimen: Specimen, incoming: float, gradients: tuple[Any, ...]) -> float | None:
    """What the Function divided its sum by. None if this is not the gradient that it gave."""
    given = gradients[specimen.input]
    if given is None or not incoming:
        return None
    got, due = given.reshape(-1, given.shape[-1])[specimen.row].double(), specimen.gradient.double()
    factor = float(got @ due / (due @ due))
    if not factor or not (got - factor * due).norm() < 0.03 * got.norm():
        return None
    divisor, is_exact = incoming / factor, (got - factor * due).norm() < 1e-4 * got.norm()
    nearest = min(specimen.divisors, key=lambda each: abs(each / divisor - 1))
    if abs(nearest / divisor - 1) < (1e-4 if is_exact else 0.02):
        return nearest
    return divisor if is_exact else None


def _specimens(args: tuple[Any, ...], tensors: list[Tensor]) -> list[Specimen]:
    plain = [each for each in tensors if type(each) in (Tensor, torch.nn.Parameter)]
    labels = next((each for each in plain if each.dtype == torch.int64 and each.dim()), None)
    if labels is None or not labels.numel() or _torch.is_inside_functorch():
        return []
    floats = [each for each in plain if each.is_floating_point() and each.numel()]
    rows = next(
        (e for e in floats if e.dim() > 1 and e.numel() == labels.numel() * e.shape[-1]), None
    )
    if rows is None or not rows.requires_grad:
        return []
    others = [each for each in floats if each is not rows]
    head = next((e for e in others if e.dim() == 2 and e.shape[1] == rows.shape[-1]), None)
    bias = next((e for e in others if head is not None and e.shape == head.shape[:1]), None)
    numbers = [each for each in args if isinstance(each, int | float) and each > 0]
    numbers += [float(each.detach()) for each in plain if not each.dim() and each > 0]
    place, found = next(n for n, each in enumerate(tensors) if each is rows), []
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        shifted = labels.roll(-1, -1)
        shifted[..., -1] = -1
        for targets in (labels.flatten(), shifted.flatten()):
            counted = (targets >= 0).nonzero()[:, 0]
            row = int(counted[len(counted) // 2]) if len(counted) else 0
            gradient = _gradient(rows.flatten(0, -2)[row].float(), head, bias, int(targets[row]))
            divisors = [1.0, max(len(counted), 1), *numbers, *(1 / each for each in numbers)]
            if gradient is not None:
                found.append(Specimen(place, row, gradient, len(counted), divisors))
    return found


def _gradient(row: Tensor, head: Tensor | None, bias: Tensor | None, target: int) -> Tensor | None:
    parts = [] if head is None else head.split(_WORDS_AT_ONCE)  # to widen no more than that
    logits = row if head is None else torch.cat([each.float() @ row for each in parts])
    if target >= len(logits):
        return None
    slopes = (logits if bias is None else logits + bias).softmax(0)
    slopes[max(target, 0)] -= 1
    if head is None:
        return slopes
    pairs = zip(slopes.split(_WORDS_AT_ONCE), parts, strict=True)
    return torch.stack([own @ each.float() for own, each in pairs]).sum(0)
