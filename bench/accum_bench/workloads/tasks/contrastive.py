"""Each prompt has to find its completion among all those of the batch, and the other way round."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accum_bench.data.collate import Batch, collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.tasks.positions import pooled, wide
from accum_bench.workloads.transformer import Transformer
from accum_impls import WholeBatchObjective

_TEMPERATURE = 0.1


class Encoder(nn.Module):
    def __init__(self, shape: BuiltinModel) -> None:
        super().__init__()
        self.trunk = Transformer(shape)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.trunk.hidden(input_ids.flatten(0, 1))
        texts = wide(pooled(hidden, attention_mask.flatten(0, 1)))
        return F.normalize(texts).unflatten(0, (-1, 2))


def pairs(rows: list[Row], shape: BuiltinModel) -> Batch:
    """Its tensors have the shape (rows, 2, positions)."""
    texts = (part for ids, first, _ in rows for part in (ids[:first], ids[first:] or ids))
    batch = collate([Row(text, len(text)) for text in texts])
    return {name: batch[name].unflatten(0, (-1, 2)) for name in ("input_ids", "attention_mask")}


def encode(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)


def in_batch_negatives(encoded: Tensor) -> Tensor:
    scores = wide(encoded[:, 0] @ encoded[:, 1].T) / _TEMPERATURE
    right = torch.arange(len(scores), device=scores.device)
    return (F.cross_entropy(scores, right) + F.cross_entropy(scores.T, right)) / 2


def reference(model: nn.Module, batch: Batch) -> Tensor:
    return in_batch_negatives(encode(model, batch))


OBJECTIVE = WholeBatchObjective(encode, in_batch_negatives)
