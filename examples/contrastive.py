"""In-batch negatives over all 64 rows, with only 8 rows' activations in memory at a time."""

import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import WholeBatchObjective, grad_cached, split


def encode(model, batch):
    return F.normalize(model(batch["query"])), F.normalize(model(batch["passage"]))


def in_batch_negatives(encoded):
    queries, passages = encoded
    return F.cross_entropy(10 * queries @ passages.T, torch.arange(len(queries)))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
objective = WholeBatchObjective(encode, in_batch_negatives)
for _ in range(20):
    query = torch.randn(64, 16)
    batch = {"query": query, "passage": torch.cat([query[:, :8], torch.randn(64, 8)], 1)}
    result = grad_cached(model, split(batch, 8), objective)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {result.loss:.3f}")
