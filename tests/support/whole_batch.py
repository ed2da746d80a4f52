"""A contrastive loss, as a WholeBatchObjective and as the plain loss of one batch."""

import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import WholeBatchObjective


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))
        self.passage = nn.Linear(5, 4)

    def forward(self, batch):
        return {"query": self.query(batch["query"]), "passage": self.passage(batch["passage"])}


def pairs(rows, device="cpu"):
    generator = torch.Generator().manual_seed(3)
    both = torch.randn(2, rows, 5, generator=generator, dtype=torch.float64).to(device)
    return {"query": both[0], "passage": both[1]}


def in_batch_negatives(encoded):
    scores = encoded["query"] @ encoded["passage"].T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def contrastive_loss(model, batch):
    return in_batch_negatives(model(batch))


CONTRASTIVE = WholeBatchObjective(lambda model, batch: model(batch), in_batch_negatives)
