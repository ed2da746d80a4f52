"""Built-in workloads whose loss is not the next token's. They share the built-in model and text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from accum_bench.data.collate import Batch
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.tasks import class_weights, contrastive, ilql, ppo


@dataclass(frozen=True)
class Task:
    model: Callable[[BuiltinModel], nn.Module]
    collate: Callable[[list[Row], BuiltinModel], Batch]
    objective: Any
    reference: Callable[[Any, Batch], Tensor]  # the whole batch's loss, with no count of ours


BUILT_IN = {
    "ppo": Task(ppo.ActorCritic, ppo.rollouts, ppo.OBJECTIVE, ppo.reference),
    "ilql": Task(ilql.Critics, ilql.episodes, ilql.OBJECTIVE, ilql.reference),
    "class_weights": Task(
        class_weights.Classifier,
        class_weights.labelled,
        class_weights.OBJECTIVE,
        class_weights.reference,
    ),
    "contrastive": Task(
        contrastive.Encoder, contrastive.pairs, contrastive.OBJECTIVE, contrastive.reference
    ),
}
