"""Rows of tokens as a batch of tensors."""

import torch
from torch import Tensor

from accum_bench.data.rows import Row
from accum_impls.bench_api import IGNORE_INDEX

Batch = dict[str, Tensor]


def collate(rows: list[Row]) -> Batch:
    """Padded on the right to the longest of these rows."""
    input_ids = torch.zeros(len(rows), max(len(row.ids) for row in rows), dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, IGNORE_INDEX)
    for index, (ids, first_target, own_labels) in enumerate(rows):
        input_ids[index, : len(ids)] = torch.tensor(ids)
        attention_mask[index, : len(ids)] = 1
        labels[index, first_target : len(ids)] = torch.tensor((own_labels or ids)[first_target:])
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
