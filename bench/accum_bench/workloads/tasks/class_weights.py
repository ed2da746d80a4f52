"""Classification with class weights, where the denominator is the sum of the rows' weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.tasks.positions import pooled, wide
from accum_bench.workloads.transformer import Transformer
from accum_impls import Objective

_WEIGHTS = torch.tensor([0.1, 0.7, 2.3, 6.1], dtype=torch.float64)


class Classifier(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.trunk, self.classes = Transformer(shape), nn.Linear(shape.width, len(_WEIGHTS))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.classes(pooled(self.trunk.hidden(input_ids), attention_mask))


def labelled(rows: list[Row], shape: BuiltinModel) -> Batch:
    """The classes are made up from the tokens."""
    return collate(rows) | {"labels": torch.tensor([sum(row.ids) % len(_WEIGHTS) for row in rows])}


def reference(model: nn.Module, batch: Batch, reduction: str = "mean") -> Tensor:
    logits = wide(model(batch["input_ids"], batch["attention_mask"]))
    return F.cross_entropy(logits, batch["labels"], _WEIGHTS.to(logits), reduction=reduction)


OBJECTIVE = Objective(
    lambda model, batch: reference(model, batch, "sum"),
    lambda batch: _WEIGHTS.to(batch["labels"].device)[batch["labels"]].sum(),
)
