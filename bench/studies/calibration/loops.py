"""What the hand-written specimens share, and accumulation that is right in other ways."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accum_impls import Objective

Pieces = list[Any]

GROUP = 64  # micro-batches


def ranks_of(model: Any) -> int:
    is_shared = hasattr(model, "no_sync") or hasattr(model, "set_requires_gradient_sync")
    return dist.get_world_size() if is_shared else 1


def over_ranks(model: Any, value: Any) -> float:
    total = torch.tensor(float(value), dtype=torch.float64, device=next(model.parameters()).device)
    if ranks_of(model) > 1:
        dist.all_reduce(total)
    return total.item()


def right_weight(model: Any, pieces: Pieces, objective: Objective) -> float:
    """For every micro-batch's sum, before the ranks' gradients are averaged."""
    total = over_ranks(model, sum(count_of(objective, piece) for piece in pieces))
    return ranks_of(model) / total if total else 0.0


def count_of(objective: Objective, piece: Any) -> float:
    count: Any = objective.count(piece)
    return float(count)


def sum_of(objective: Objective, model: Any, piece: Any) -> Tensor:
    loss: Any = objective.loss(model, piece)
    return loss


@contextmanager
def syncing(model: Any, enabled: bool) -> Iterator[None]:
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(enabled)
    with model.no_sync() if hasattr(model, "no_sync") and not enabled else nullcontext():
        yield


def accumulate(
    model: Any,
    pieces: Pieces,
    objective: Objective,
    weight: Callable[[Any], float],
    after_each: Callable[[], object] = lambda: None,
) -> None:
    for position, piece in enumerate(pieces, start=1):
        with syncing(model, position == len(pieces)):
            (sum_of(objective, model, piece) * weight(piece)).backward()
        after_each()


def times(factor: float, model: Any, pieces: Pieces, objective: Objective) -> None:
    """The right gradient × `factor`."""
    weight = factor * right_weight(model, pieces, objective)
    accumulate(model, pieces, objective, lambda _: weight)


def with_gradients(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.grad is not None]


def in_a_buffer(
    dtype: torch.dtype | None, model: Any, pieces: Pieces, objective: Objective
) -> None:
    """Syncs every micro-batch, and moves its gradient to a running sum of this dtype."""
    weight, sums = right_weight(model, pieces, objective), dict[Any, Tensor]()
    for piece in pieces:
        (sum_of(objective, model, piece) * weight).backward()
        for parameter in with_gradients(model):
            sums[parameter] = parameter.grad.to(dtype or parameter.dtype) + sums.get(parameter, 0)
            parameter.grad = None
    for parameter, total in sums.items():
        parameter.grad = total.to(parameter.dtype)


def divides_at_the_end(model: Any, pieces: Pieces, objective: Objective) -> None:
    accumulate(model, pieces, objective, lambda _: 1.0)
    weight = right_weight(model, pieces, objective)
    for parameter in with_gradients(model):
        parameter.grad *= weight


def weights_the_means(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for position, piece in enumerate(reversed(pieces), start=1):
        count = count_of(objective, piece)
        with syncing(model, position == len(pieces)):
            mean = sum_of(objective, model, piece) / (count or 1)
            (mean * (count * weight)).backward()


def keeps_its_own_sum(model: Any, pieces: Pieces, objective: Objective) -> None:
    in_a_buffer(None, model, pieces, objective)


def adds_an_epsilon(model: Any, pieces: Pieces, objective: Objective) -> None:
    total = over_ranks(model, sum(count_of(objective, piece) for piece in pieces))
    accumulate(model, pieces, objective, lambda _: ranks_of(model) / (total + 1e-12))


def guards_a_count_of_zero(model: Any, pieces: Pieces, objective: Objective) -> None:
    counts: list[Any] = [objective.count(piece) for piece in pieces]
    total = torch.as_tensor(sum(counts))
    if ranks_of(model) > 1:
        dist.all_reduce(total)
    for position, piece in enumerate(pieces, start=1):
        with syncing(model, position == len(pieces)):
            share = sum_of(objective, model, piece) / total.where(total > 0, 1)
            (share * ranks_of(model)).backward()


def syncs_in_groups(model: Any, pieces: Pieces, objective: Objective) -> None:
    weight = right_weight(model, pieces, objective)
    for start in range(0, len(pieces), GROUP):
        accumulate(model, pieces[start : start + GROUP], objective, lambda _: weight)
