"""A workload and a strategy of your own, for `run` and `plan`.

accum-bench run --workload examples/own_work.py:images --strategy examples/own_work.py:by_rows
accum-bench plan --workload examples/own_work.py:images --batch 61 --memory 8MiB
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accum_impls import Objective


def images():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.GELU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(16 * 30 * 30, 3)
    )
    dataset = TensorDataset(torch.randn(256, 3, 32, 32), torch.randint(3, (256,)))
    weights = torch.tensor([0.3, 1.0, 4.7])

    def summed_loss(model, batch):
        pixels, labels = batch
        return F.cross_entropy(model(pixels), labels, weights.to(labels.device), reduction="sum")

    objective = Objective(summed_loss, lambda batch: weights.to(batch[1].device)[batch[1]].sum())
    return model, lambda rows: DataLoader(dataset, rows, shuffle=True), objective


def by_rows(model, micro_batches, objective):
    """Weights each mean by its rows, which class weights make wrong."""
    rows = sum(len(labels) for _, labels in micro_batches)
    for batch in micro_batches:
        mean = objective.loss(model, batch) / objective.count(batch)
        (mean * len(batch[1]) / rows).backward()
