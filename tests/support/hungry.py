"""A layer that needs memory for each row, in forward or in backward."""

import torch
from torch import nn

from accum_impls import Objective

SQUARES = Objective(lambda model, batch: model(batch).square().sum(), len)


def mean_square(model, batch):
    return model(batch).square().sum() / len(batch)


class Hungry(nn.Module):
    """`allocate(rows)` is called in the pass that `when` names. Its buffer counts the rows."""

    def __init__(self, when="forward", dropout=0.0):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 1)
        self.register_buffer("rows_seen", torch.zeros((), dtype=torch.long))
        self.when, self.allocate = when, lambda rows: None

    def forward(self, batch):
        self.rows_seen += len(batch)
        hidden = self.drop(self.first(batch))
        if self.when == "forward":
            self.allocate(len(batch))
        else:
            hidden.register_hook(lambda gradient: (self.allocate(len(batch)), gradient)[1])
        return self.last(hidden.tanh())


def at_most(limit, device="cpu"):
    """More rows than that ask the real allocator for more than any machine has."""
    return lambda rows: len(torch.empty(2**50 * (rows > limit), dtype=torch.uint8, device=device))
