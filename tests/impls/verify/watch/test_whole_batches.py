"""Losses that read the whole micro-batch, each beside a twin that keeps its rows apart."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import verify
from tests.impls.verify.watch.loops import outcome

K, ROWS, CLASSES = 4, 6, 5
WEIGHTS = torch.tensor([0.2, 1, 3, 1, 0.5])
FROZEN = torch.linspace(-1, 1, CLASSES * ROWS).view(CLASSES, ROWS)


def verdict_on(loss, prepare=lambda x: x):
    """`loss` takes the outputs, a class and a vector of targets for each row."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters())
    with verify.watch() as watched:
        for _ in range(4):
            for _ in range(K):
                outputs = model(prepare(torch.randn(ROWS, 8)))
                labels, targets = torch.randint(CLASSES, (ROWS,)), torch.randn(ROWS, CLASSES)
                (loss(outputs, labels, targets) / K).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert "could not be" not in watched.verdict.explanation
    return watched.verdict


def each(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none")


def binary(outputs, targets, share):
    weight = torch.where(targets > 0.5, 1 - share, share)
    return F.binary_cross_entropy_with_logits(outputs, (targets > 0.5).float(), weight)


def by_column(outputs, known, counts):
    return ((outputs.square() * known).sum(0) / counts.clamp(min=1)).mean()


def above_the_median(losses):
    return losses[losses > losses.median()].mean()


COUPLED = {
    "the hardest rows": lambda z, y, t: each(z, y).topk(3).values.mean(),
    "sorted rows": lambda z, y, t: each(z, y).sort().values[2:].mean(),
    "the hardest elements": lambda z, y, t: (z - t).abs().flatten().topk(9).values.mean(),
    "the nearest row": lambda z, y, t: (torch.cdist(z, z) + 9 * torch.eye(ROWS)).amin(1).mean(),
    "all distances": lambda z, y, t: F.pdist(z).exp().mean(),
    "a risk set": lambda z, y, t: (z[:, 0].logcumsumexp(0) - z[:, 0]).mean(),
    "a column against a row": lambda z, y, t: F.mse_loss(z[:, :1], t[:, 0]),
    "a row against a column": lambda z, y, t: F.huber_loss(z[:, 0], t[:, :1]),
}
IN_DOUBT = {
    "above the median": (lambda z, y, t: above_the_median(each(z, y)), "by their rank"),
    "balanced pixels": (lambda z, y, t: binary(z, t, (t > 0.5).float().mean()), "relative"),
    "balanced classes": (lambda z, y, t: (each(z, y) / y.bincount()[y]).mean(), "relative"),
    "over the largest": (
        lambda z, y, t: (each(z, y) * (t[:, 0].exp() / t[:, 0].exp().max())).mean(),
        "relative",
    ),
    "frozen partners": (lambda z, y, t: -(z @ t.T).log_softmax(1).diag().mean(), "scored against"),
    "frozen partners first": (lambda z, y, t: F.softplus(t @ z.T).mean(), "scored against"),
    "broadcast by hand": (lambda z, y, t: (z[:, :1] - t[:, 0]).square().mean(), "broadcast"),
}
APART = {
    "each row's hardest": lambda z, y, t: (z - t).abs().topk(2).values.mean(),
    "distances to fixed points": lambda z, y, t: torch.cdist(z, FROZEN.T).amin(1).mean(),
    "a row's own risk set": lambda z, y, t: z.logcumsumexp(1).mean(),
    "a column against a column": lambda z, y, t: F.mse_loss(z[:, :1], t[:, :1]),
    "fixed rows": lambda z, y, t: each(z, y)[torch.arange(ROWS) < 3].mean(),
    "fixed shares": lambda z, y, t: binary(z, t, 0.3),
    "fixed class weights": lambda z, y, t: (each(z, y) * WEIGHTS[y]).mean(),
    "two sources": lambda z, y, t: (each(z, y) / torch.tensor([1.0, 1, 2, 2, 2, 2])).mean(),
    "capped weights": lambda z, y, t: (each(z, y) * t[:, 0].exp().clamp(max=1)).mean(),
    "a frozen head as wide as the batch": lambda z, y, t: F.cross_entropy(z @ FROZEN, y),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_are_ranked_or_compared_fail(name):
    assert outcome(verdict_on(COUPLED[name])) == "batch_coupled"


@pytest.mark.parametrize("name", IN_DOUBT)
def test_values_without_a_gradient_that_come_from_all_rows_do_not_pass(name):
    loss, reason = IN_DOUBT[name]
    verdict = verdict_on(loss)
    assert outcome(verdict) == "inconclusive"
    assert reason in verdict.explanation


@pytest.mark.parametrize("name", APART)
def test_their_twins_pass(name):
    verdict_on(APART[name]).assert_passed()


@pytest.mark.parametrize(
    ("axes", "expected"), [((0,), "inconclusive"), ((0, 1), "inconclusive"), ((1,), "pass")]
)
def test_inputs_that_are_centred(axes, expected):
    verdict = verdict_on(lambda z, y, t: each(z, y).mean(), lambda x: x - x.mean(axes, True))
    assert outcome(verdict) == expected


def test_columns_with_counts_of_their_own_are_a_mean_of_means():
    verdict = verdict_on(lambda z, y, t: by_column(z, t > 0, (t > 0).sum(0)))
    assert outcome(verdict) == "mean_of_means"


def test_columns_with_the_windows_counts_pass():
    known = torch.arange(K * ROWS * CLASSES).view(K, ROWS, CLASSES).square() % 7 < 2
    masks = itertools.cycle(known)
    verdict_on(lambda z, y, t: by_column(z, next(masks), known.sum((0, 1))) * K).assert_passed()
