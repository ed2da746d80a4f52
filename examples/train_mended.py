"""A language model on rows of different lengths, with exact accumulation."""

import argparse
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--bs", type=int, default=4)
parser.add_argument("--ga", type=int, default=4)
args = parser.parse_args()

torch.manual_seed(0)
rows = [torch.randint(1, 100, (length,)) for length in torch.randint(4, 60, (256,))]
loader = DataLoader(rows, args.bs, shuffle=True, collate_fn=lambda rows: pad_sequence(rows, True))
model = nn.Sequential(nn.Embedding(100, 32), nn.Dropout(0.1), nn.Linear(32, 100))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

batches = iter(loader)
while window := list(islice(batches, args.ga)):
    targets = sum((ids[:, 1:] != 0).sum() for ids in window)
    for ids in window:
        logits = model(ids)[:, :-1].transpose(1, 2)
        loss = F.cross_entropy(logits, ids[:, 1:], ignore_index=0, reduction="sum")
        (loss / targets).backward()
    optimizer.step()
    optimizer.zero_grad()

torch.save(model.state_dict(), "model.pt")
