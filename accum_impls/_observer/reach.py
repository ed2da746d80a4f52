"""Which elements of a node's inputs a gradient in some elements of its outputs would reach.

Autograd itself is not asked, since a second backward pass would set off the hooks of DDP, FSDP and
DeepSpeed, and needs weights that those have freed. A node that only moves elements is run.
"""

import re
from functools import cache

import torch
from torch import Tensor

from .. import _torch
from .._loss_graph.reductions import is_wrapper, kind_of
from .._torch import Node
from .graph import shape_of

Marks = list[Tensor | None]

_SAME_PLACE = ("Alias", "ToCopy", "NativeDropout", "LogSigmoid", "Gelu", "Prelu", "Softplus")
_MOVES = ("Permute", "Select", "Slice", "Squeeze", "T", "Transpose", "Unsqueeze", "View")
_BY_INDEX = ("Index", "Gather", "MaskedS", "Scatter", "Take")
# What a ranking picks depends on all that it has compared, also where no gradient goes.
_ALONG_A_DIM = (
    *("Softmax", "Logsumexp", "Logcumsumexp", "Cum", "Norm", "Var", "Std", "Prod"),
    *("Amax", "Amin", "Max", "Min", "Topk", "Sort", "Kthvalue", "Median", "Nanmedian"),
)
_WITHIN_A_ROW = (
    *("Conv", "Pool", "Attention", "Upsample", "GroupNorm", "pad", "Pad", "NllLoss", "GroupedMm"),
)


def reached(node: Node, marks: Marks) -> Marks | None:
    """One for each input. None if that cannot be told."""
    kind = kind_of(node)
    shapes = [None if each is None else shape_of(each, nr) for each, nr in node.next_functions]
    if is_wrapper(node):
        return [*marks, *[None] * len(shapes)][: len(shapes)]
    mark = next(each for each in marks if each is not None)
    if _torch.is_custom_function(node):
        return _by_rows(mark, shapes)
    if node.name().endswith("CopySlices"):
        return [mark, *[None] * (len(shapes) - 1)]
    if _is_pointwise(kind) or (kind.endswith(("Loss", "Entropy", "Logits")) and "Nll" not in kind):
        return [None if each is None else _fitted(mark, each) for each in shapes]
    if kind in ("Mm", "Bmm", "Addmm", "Baddbmm"):
        spread = [mark, mark.any(-1, keepdim=True), mark.any(-2, keepdim=True)][-len(shapes) :]
    elif kind in ("Cdist", "EuclideanDist"):
        spread = [mark.any(-1)[..., None], mark.any(-2)[..., None]]
    elif kind == "Pdist":
        spread = [mark.any()]
    elif "BatchNorm" in kind:
        others = [axis for axis in range(mark.dim()) if axis != 1]
        spread = [mark.any(others, keepdim=True) if _torch.saved(node, "training") else mark]
    elif "LayerNorm" in kind or "RmsNorm" in kind:
        axes = range(-len(_torch.saved(node, "normalized_shape")), 0)
        spread = [mark.any(list(axes), keepdim=True)]
    elif any(each in kind for each in _WITHIN_A_ROW):
        return _by_rows(mark, shapes)
    elif not (hooks := _torch.unpack_hooks(node)) or (
        kind.startswith(_BY_INDEX) and not any(hooks)
    ):
        return _run(node, marks, is_a_move=kind in _MOVES or kind == "UnsafeView")
    elif any(each in kind for each in _ALONG_A_DIM) and _torch.has_saved(node, "dim"):
        spread = [_along(mark, _torch.saved(node, "dim"), len(shapes[0] or ()))]
    elif not mark.dim():
        spread = [mark] * len(shapes)
    else:
        return None
    pairs = zip(shapes, [*spread, *[None] * len(shapes)], strict=False)
    return [
        None if shape is None or each is None else _fitted(each, shape) for shape, each in pairs
    ]


@cache
def _is_pointwise(kind: str) -> bool:
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", kind).lower()
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if kind in _SAME_PLACE or packet is None or kind in ("Max", "Min"):
        return kind in _SAME_PLACE
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _fitted(mark: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes broadcasting, or spreads over the axes that `mark` has only once."""
    while mark.dim() > len(shape):
        mark = mark.any(0)
    for axis in range(-mark.dim(), 0):
        if shape[axis] == 1 and mark.shape[axis] != 1:
            mark = mark.any(axis, keepdim=True)
    return mark.expand(shape)


def _by_rows(mark: Tensor, shapes: list[tuple[int, ...] | None]) -> Marks | None:
    """For a kernel that treats the places of its first axis apart."""
    if not mark.dim():
        return [None if each is None else mark.expand(each) for each in shapes]
    rows = mark.flatten(1).any(1) if mark.dim() > 1 else mark
    found: Marks = [
        rows.view(-1, *[1] * (len(each) - 1)).expand(each)
        if each and each[0] == len(rows)
        else None
        for each in shapes
    ]
    return found if any(each is not None for each in found) else None


def _along(mark: Tensor, dims: int | tuple[int, ...] | None, ndim: int) -> Tensor:
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    axes = sorted(signed(each) % max(ndim, 1) for each in listed)
    if mark.dim() == ndim:
        return mark.any(axes, keepdim=True)
    for axis in axes:
        mark = mark.unsqueeze(axis)
    return mark


def signed(number: int) -> int:
    """torch hands a saved axis over without its sign."""
    return number - 2**64 if number >= 2**63 else number


def _run(node: Node, marks: Marks, *, is_a_move: bool) -> Marks:
    kinds = _torch.outputs_of(node)
    given = [
        each if each is None or is_a_move else each.to(kind.dtype)
        for each, kind in zip(marks, kinds, strict=True)
    ]
    found = node(*given)
    results = found if isinstance(found, tuple) else (found,)
    return [None if each is None else each if is_a_move else each != 0 for each in results]
