"""A user's own small model and loss, for `verify.check`."""

import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import Objective, split, token_normalized, verify


def classifier(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.ReLU(), nn.Linear(16, 4))


def examples(rows=12):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, 6, generator=generator), torch.randint(4, (rows,), generator=generator)


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def summed_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def count_rows(batch):
    return len(batch[1])


BY_ROWS = Objective(summed_loss, count_rows)


def checked(strategy=token_normalized, model=None, batch=None, objective=BY_ROWS, rows=5, **more):
    """By default 12 rows in micro-batches of 5, 5 and 2."""
    more.setdefault("split", lambda whole: split(whole, rows))
    model = classifier() if model is None else model
    return verify.check(strategy, model, examples() if batch is None else batch, objective, **more)
