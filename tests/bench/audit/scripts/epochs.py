"""A right loop over epochs that end in a short window, and the ways to end one."""

import math
import time

import torch
import torch.nn.functional as F
from common import MICRO_BATCH, WORDS, K
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

ROWS = 16 * (600 if "long" in WORDS else 3) + (0 if "even" in WORDS else 8)
inputs, labels = torch.randn(ROWS, 8), torch.randint(5, (ROWS,))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(inputs, labels, strict=True)


def batches():
    if WORDS & {"by_hand", "in_order"}:
        order = torch.arange(ROWS) if "in_order" in WORDS else torch.randperm(ROWS)
        return ((inputs[rows], labels[rows]) for rows in order.split(MICRO_BATCH))
    if "subset" in WORDS:
        everything = TensorDataset(inputs.repeat(2, 1), labels.repeat(2))
        return DataLoader(everything, MICRO_BATCH, sampler=range(ROWS))
    if "stream" in WORDS:
        return DataLoader(Stream(), MICRO_BATCH)
    return DataLoader(TensorDataset(inputs, labels), MICRO_BATCH, True, drop_last="whole" in WORDS)


def step():
    global seen
    for each in model.parameters():
        each.grad /= MICRO_BATCH * K if "fixed_k" in WORDS and K > 1 else seen
    optimizer.step()
    optimizer.zero_grad()
    seen = 0
    time.sleep(0.1 if "slow" in WORDS else 0)


model = nn.Linear(8, 5)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
last = math.ceil(ROWS / MICRO_BATCH)
seen = made = 0
if "own_length" in WORDS:
    for _ in range(2):
        for number, (x, y) in enumerate(batches(), 1):
            F.cross_entropy(model(x), y, reduction="sum").backward()
            seen += len(y)
            if number % K == 0 or number == last:
                step()
for _ in range(2):
    for index, (x, y) in enumerate(loader := batches()):
        F.cross_entropy(model(x), y, reduction="sum").backward()
        seen, made = seen + len(y), made + 1
        number = made if "one_counter" in WORDS else index + ("from_zero" not in WORDS)
        if number % K == 0 or ("ends_early" in WORDS and index + 2 == len(loader)):
            step()
    if "drops" in WORDS:
        optimizer.zero_grad()
        seen = 0
    elif seen and "carries" not in WORDS:
        step()
