"""Whether rows interact, in which case no weighting of micro-batches gives the full batch.

The first and the last rows' items are sent backward through the part of the loss that has no
weights. The nodes are called by hand, so that no hook of DDP, FSDP or DeepSpeed runs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from accum_impls import _torch
from accum_impls._core.autocast import without_autocast
from accum_impls._loss_graph.reductions import Term, depends_on_the_batch, is_wrapper, kind_of
from accum_impls._torch import Node
from accum_impls._trainers.terms import reduces_the_first_axis

_Edge = tuple[Node, int]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAYERS = ("Attention", "Convolution", "Embedding", "LayerNorm", "GroupNorm", "RmsNorm", "Rnn")
_PRODUCTS = ("Addmm", "Bmm", "Linear", "Mm", "Mv")
_RANKINGS = ("Kthvalue", "Median", "Sort", "Topk")
_NO_WEIGHTING = "so no weighting of micro-batches gives the full batch's gradient"


class Layers:
    """Made after the first forward pass. A BatchNorm in a tower that is not used does no harm."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        layers = [each for model in models for each in model.named_modules()]
        self._has_data_parallel = any(isinstance(each, nn.DataParallel) for _, each in layers)
        norms = ((name, each) for name, each in layers if isinstance(each, _BATCH_NORMS))
        self._norms = [(name, each, _calls_of(each)) for name, each in norms]

    def coupling(self, passes: int, k: int) -> str | None:
        """After so many forward passes in all."""
        if self._has_data_parallel:
            return (
                "DataParallel averages each GPU's mean, and hides their counts. Start one process "
                "for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one."
            )
        for name, layer, calls in self._norms:
            sees_the_batch = k == 1 and isinstance(layer, nn.SyncBatchNorm)
            if sees_the_batch or not (layer.training or layer.running_mean is None):
                continue
            if passes == 1 or calls is None or _calls_of(layer) != calls:
                return (
                    f"The layer {name} is a BatchNorm that takes its statistics from the "
                    f"micro-batch, {_NO_WEIGHTING}. Keep it in eval mode, or use GroupNorm."
                )
        return None


def _calls_of(layer: Any) -> int | None:
    is_counting = layer.track_running_stats and layer.num_batches_tracked is not None
    return int(layer.num_batches_tracked) if is_counting else None


def balance_loss_in(models: Iterable[nn.Module]) -> str | None:
    """To word the refusal of a loss that was not understood."""
    configs = (vars(each).get("config") for model in models for each in model.modules())
    names = ("router_aux_loss_coef", "aux_loss_coef")
    if any(getattr(each, name, 0) for each in configs for name in names):
        return (
            f"A router's balance loss is a statistic of the whole batch, {_NO_WEIGHTING}. "
            "Set its coefficient to 0, or use grad_cached in a loop of your own."
        )
    return None


def pooling_in_loss(terms: list[Term], rows: int) -> str | None:
    """Only a sign of it, since the first axis may be time."""
    nodes = (node for each in terms for node in _head_below(_inputs_of(each)))
    for node in nodes:
        is_pooled = reduces_the_first_axis(node) and _shape(node.next_functions[0])[0] % rows == 0
        # With one row, no gradient can show that rows are scored against rows.
        is_paired = rows == 1 and kind_of(node) == "Mm" and _shape((node, 0))[0] == 1
        if (is_pooled or is_paired) and all(_takes_data(each) for each, _ in node.next_functions):
            return (
                "The loss adds up or pairs its rows before its last step, as a mean for each class "
                f"does, {_NO_WEIGHTING}. If that first axis is time, pass make_exact a count= that "
                "gives the loss's denominator for a batch."
            )
    return None


def coupling_in_loss(terms: list[Term], rows: int) -> str | None:
    for term in terms:
        with torch.no_grad(), without_autocast(_torch.outputs_of(term.node)[0].device):
            is_coupled = not _torch.is_custom_function(term.node) and _rows_meet(term, rows)
        if is_coupled:
            return (
                "One row's loss depends on other rows, as with in-batch negatives, a balance loss "
                f"or a statistic of the batch, {_NO_WEIGHTING}. Use grad_cached in a loop of your "
                "own."
            )
    return None


def _rows_meet(term: Term, rows: int) -> bool:
    edges = _inputs_of(term)
    head = _head_below(edges)
    if any(_ranks_rows(each) or _spreads_a_statistic(each) for each in head):
        return True
    if rows == 1:
        return False
    items = (_shape(edges[0]) or (1,))[0]
    may_be_one_pair = rows == 2 and math.prod(_shape(edges[0])) == 1
    if items == 0 or may_be_one_pair:
        return False
    own = items // rows if items % rows == 0 else 1
    first, last = (
        _reached({edge: _seed(edge, part) for edge in edges if _shape(edge)}, head)
        for part in (slice(own), slice(items - own, None))
    )
    for edge, support in first.items():
        if (len(support) % rows and len(support) % items) or not _takes_data(edge[0]):
            continue
        if len(support) == rows and support[0].any() and support[-1].any():
            return True
        if items > 1 and edge in last and (support & last[edge]).any():
            return True
    return False


def _inputs_of(term: Term) -> list[_Edge]:
    is_opaque = _torch.is_custom_function(term.node)
    return [each for each in term.node.next_functions if each[0] is not None and not is_opaque]


def _head_below(edges: list[_Edge]) -> list[Node]:
    """The nodes above the last layers, each before those that it feeds in backward."""
    waiting, pending = Counter[Node](), [node for node, _ in edges]
    inside: dict[Node, bool] = {}
    while pending:
        if (node := pending.pop()) not in inside:
            inside[node] = _can_be_called(node)
            below = [each for each, _ in node.next_functions if each is not None and inside[node]]
            waiting.update(below)
            pending += below
    order, ready = [], [node for node in inside if not waiting[node]]
    while ready:
        if inside[node := ready.pop()]:
            order.append(node)
            for each in (each for each, _ in node.next_functions if each is not None):
                waiting[each] -= 1
                ready += [] if waiting[each] else [each]
    return order


def _can_be_called(node: Node) -> bool:
    kind, inputs = kind_of(node), [each for each, _ in node.next_functions]
    if _torch.is_custom_function(node):
        return is_wrapper(node)
    if not inputs or any(each in kind for each in _LAYERS):
        return False
    if kind in _PRODUCTS and any(map(_is_a_weight, inputs)):
        return False
    return _torch.has_its_saved_tensors(node)


def _is_a_weight(node: Node) -> bool:
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return node is None or not node.next_functions


def _takes_data(node: Node) -> bool:
    return _torch.is_custom_function(node) or depends_on_the_batch(node, [])


def _ranks_rows(node: Node) -> bool:
    if kind_of(node) not in _RANKINGS:
        return False
    axes = len(_shape(node.next_functions[0]))
    return axes == 1 or not _torch.has_saved(node, "dim") or _torch.saved(node, "dim") == 0


def _spreads_a_statistic(node: Node) -> bool:
    """As `x / x.std()` or `mean.expand(rows)`, which shows even in a micro-batch of one."""
    has_items = not is_wrapper(node) and bool(_shape((node, 0)))
    scalars = (e[0] for e in node.next_functions if e[0] is not None and not _shape(e))
    return has_items and any(map(_takes_data, scalars))


def _shape(edge: _Edge) -> tuple[int, ...]:
    return tuple(_torch.outputs_of(edge[0])[edge[1]].shape)


def _seed(edge: _Edge, part: slice) -> Tensor:
    """Uneven, since a softmax sends nothing back for a constant."""
    like = _torch.outputs_of(edge[0])[edge[1]]
    seed = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    pattern = torch.arange(seed[part].numel(), device=like.device) % 7 + 1
    seed[part] = pattern.view_as(seed[part])
    return seed


def _reached(gradients: dict[_Edge, Tensor], head: list[Node]) -> dict[_Edge, Tensor]:
    """For each output of the last layers, which of its vectors got a gradient."""
    for node in head:
        arrived = [gradients.pop((node, n), None) for n in range(len(_torch.outputs_of(node)))]
        if all(each is None for each in arrived):
            continue
        sent = arrived if is_wrapper(node) else node(*arrived)
        sent = (sent,) if isinstance(sent, Tensor) else sent
        for edge, gradient in zip(node.next_functions, sent, strict=False):
            if edge[0] is not None and gradient is not None:
                like = _torch.outputs_of(edge[0])[edge[1]]
                gradient = gradient.sum_to_size(like.shape).to(like.dtype)
                gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
    supports = {edge: each.nan_to_num(0.0) != 0 for edge, each in gradients.items() if each.dim()}
    return {edge: each.any(-1) if each.dim() > 1 else each for edge, each in supports.items()}
