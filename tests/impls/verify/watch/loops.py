"""A small model and a loop, into which each test puts its own loss."""

import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import verify

WORDS, WIDTH, K = 11, 8, 3


class Model(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(32, WIDTH)
        self.middle, self.head = middle or nn.Dropout(0.1), nn.Linear(WIDTH, WORDS)

    def hidden(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        return self.middle(self.embedding(ids) + self.positions(places)).tanh()

    def forward(self, ids, with_head=True):
        return self.head(self.hidden(ids)) if with_head else self.hidden(ids)


class Layer(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def windows(steps=2, k=K, rows=4, seed=0, device="cpu", length=6):
    """Each micro-batch is its ids and labels, with another number of targets in each row."""
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(WORDS, (2, steps, k, rows, length), generator=generator)
    lengths = torch.randint(1, length + 1, (steps, k, rows, 1), generator=generator)
    labels = labels.where(torch.arange(length) < lengths, -100)
    pairs = zip(ids.to(device), labels.to(device), strict=True)
    return [list(zip(*each, strict=True)) for each in pairs]


def count(window):
    return sum((labels != -100).sum() for _, labels in window)


def entropy(logits, labels, reduction="sum", **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction, **options)


def right(model, ids, labels, window):
    return entropy(model(ids), labels) / count(window)


def mean_of_means(model, ids, labels, window):
    return entropy(model(ids), labels, "mean") / len(window)


def train(model, loss=right, data=None, before_the_step=lambda model: None):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for window in data or windows():
        for ids, labels in window:
            loss(model, ids, labels, window).backward()
        before_the_step(model)
        optimizer.step()
        optimizer.zero_grad()


def verdict_on(loss=right, model=None, **options):
    with verify.watch() as watched:
        train(model or Model(), loss, **options)
    return watched.verdict


def outcome(verdict):
    return verdict.cause if verdict.verdict == "fail" else verdict.verdict
