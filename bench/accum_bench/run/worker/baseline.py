"""Plain PyTorch on a configuration's own micro-batches, for an error past the tolerance."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accum_bench.run.job import Task
from accum_bench.run.worker.context import Context
from accum_bench.workloads.runtime.base import placed
from accum_impls import Objective
from accum_impls.bench_api import Distance, Gradient, counts_in, distance, in_parts, sums_in


def on_the_same_micro_batches(context: Context, task: Task, oracle: Gradient) -> Distance | None:
    """Those of all ranks, one after another. None for a loss that only a window can weigh."""
    configured, rows, precision = (
        context.configured(task),
        context.rows(task),
        context.configuration(task).precision,
    )
    objective = context.work.objective(configured.name, configured.ranks, precision)
    if not isinstance(objective, Objective):
        return None
    loaded = (configured.load(rows, rank) for rank in range(configured.ranks))
    pieces = [piece for each in loaded for piece in configured.split(each)]
    counts = [counts_in(objective.count(piece)) for piece in pieces]

    def share(piece: Any, model: nn.Module) -> Tensor:
        sums = sums_in(objective.loss(model, placed(piece, context.device, precision)))
        totals = {name: sum(each.get(name, 0) for each in counts) for name in sums}
        means = [sums[name].double() / total for name, total in totals.items() if total]
        return sum(means, torch.zeros(()))

    model, shares = context.new_model(), [partial(share, piece) for piece in pieces]
    try:
        with context.work.checking(precision):
            plain = in_parts(model, shares, precision, scaled=configured.takes_scaler)
    except ValueError:  # causal_lm() corrects a model's own count only inside a window
        return None
    return distance(plain.gradient, oracle)
