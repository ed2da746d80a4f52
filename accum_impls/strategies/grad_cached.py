from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from accum_impls._core.autocast import without_autocast
from accum_impls._core.model_state import ModelState, RandomState
from accum_impls._core.parallel import Ranks
from accum_impls._core.repeatability import Repetition, without_a_graph
from accum_impls._core.window import Window, as_list
from accum_impls._objective import Objective, WholeBatchObjective, WindowResult
from accum_impls._torch import tree_flatten, tree_leaves, tree_map, tree_unflatten


def grad_cached(
    model: nn.Module,
    micro_batches: Iterable[Any],
    objective: WholeBatchObjective,
    *,
    scaler: GradScaler | None = None,
    group: ProcessGroup | None = None,
    sync_each: bool = False,
) -> WindowResult:
    """Encodes every micro-batch, takes the loss on them all, then encodes again with gradients.

    It equals the full batch when rows meet only in the loss, as with in-batch negatives. It costs
    one more forward pass.

    Args:
        objective: A `WholeBatchObjective`.
        model, micro_batches, scaler, group, sync_each: As for `token_normalized`.

    Returns:
        A `WindowResult` with the loss of the whole batch.

    Raises:
        ValueError: If the second pass gives other encodings than the first, or the encodings'
            shapes cannot be joined.
        TypeError: If the objective is of another kind, or `encode` returns no tensors with rows.
        NotImplementedError: As for `token_normalized`.
    """
    if not isinstance(objective, WholeBatchObjective):
        raise TypeError("grad_cached takes a WholeBatchObjective(encode, loss).")
    batches, repetition = as_list(micro_batches), Repetition()
    # By the chain rule, the gradient of encoding · (d loss / d encoding) is a micro-batch's part.
    earlier: list[Tensor] = []

    def along_slopes(model: nn.Module, batch: Any) -> Tensor:
        encoded = tree_leaves(objective.encode(model, batch))
        if earlier:
            repetition.compare(earlier, encoded)
        slopes = [each.grad for each in earlier] or [None] * len(encoded)
        pairs = zip(encoded, slopes, strict=True)
        products = [(e * (0 if s is None else s)).sum() for e, s in pairs if e.requires_grad]
        return sum((each.to(window.device) for each in products), zero)

    chained = Objective(along_slopes, lambda batch: 1)
    window = Window(model, batches, chained, None, group, sync_each=sync_each)
    zero = torch.zeros((), device=window.device)
    if not window.ranks.is_sharded:
        window.ranks.idle_pass(syncs=False)  # DDP's first forward pass makes collectives
    model_state, states, encodings = ModelState(model), [], []
    with without_a_graph():
        for filler in window.fillers if window.ranks.is_sharded else ():
            objective.encode(model, filler)
        for batch in batches:
            states.append(RandomState())
            with window.rope.closing(window.rope.gap_of(batch)):
                encodings.append(_as_leaves(objective.encode(model, batch)))
    model_state.restore()
    torch.clear_autocast_cache()  # casts that were made without a graph would pass no gradient on

    loss = objective.loss(_joined(encodings, window.ranks))
    if batches or loss.requires_grad:
        with without_autocast(window.device):
            (loss if scaler is None else scaler.scale(loss)).backward()
    afterwards = RandomState()
    for position, (batch, syncs) in enumerate(window):
        states[position].restore()  # so that dropout drops what it did the first time
        earlier[:] = tree_leaves(encodings[position])
        with window.ranks.average_gradients(syncs):
            # Each rank holds a part of one loss, and DDP averages: × ranks makes that a sum.
            window.backward(window.forward(batch)["loss"] * window.ranks.size)
    afterwards.restore()
    repetition.require_the_same(window.ranks)
    return WindowResult(loss.detach())


def _as_leaves(encoded: Any) -> Any:
    tensors, structure = tree_flatten(encoded)
    if not tensors or not all(isinstance(each, Tensor) and each.dim() for each in tensors):
        raise TypeError(
            "encode has to return a tensor, or a tuple or dict of tensors, each with a first "
            "dimension to be joined along."
        )
    # Copies, since a view such as hidden[:, 0] would keep all of `hidden` alive.
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in tensors]
    return tree_unflatten(leaves, structure)


def _joined(encodings: list[Any], ranks: Ranks) -> Any:
    """The other ranks' encodings are constants here; their gradients are those ranks' work."""
    if ranks.size > 1:
        by_rank = tree_map(lambda each: each.to(ranks.device), ranks.gather(encodings))
        by_rank[ranks.place] = encodings
        encodings = [encoding for own in by_rank for encoding in own]
    if not encodings:
        raise ValueError("A window needs at least one micro-batch.")
    return tree_map(_along_rows, *encodings)


def _along_rows(*parts: Tensor) -> Tensor:
    if len(shapes := {tuple(each.shape[1:]) for each in parts}) > 1:
        raise ValueError(
            f"encode returned rows of the shapes {sorted(shapes)}, which cannot be joined. Pool "
            "them, or put the tokens in the first dimension."
        )
    return torch.cat([each.to(parts[0].device) for each in parts])
