"""The ways to write a loss, each right and wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.impls.verify.watch.loops import (
    WORDS,
    K,
    count,
    entropy,
    mean_of_means,
    outcome,
    right,
    verdict_on,
    windows,
)

CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)


class FusedHead(torch.autograd.Function):
    """Like Liger's: it takes the gradients in forward, and keeps nothing else."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, reduction, cap=None):
        with torch.enable_grad():
            own = [each.detach().requires_grad_() for each in (hidden, weight)]
            logits = F.linear(*own)
            loss = entropy(logits if cap is None else (9 * logits).tanh(), labels, reduction)
        ctx.save_for_backward(*torch.autograd.grad(loss, own))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(each * gradient for each in ctx.saved_tensors), None, None, None


def chosen(model, ids, labels):
    return -model(ids).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def in_chunks(run):
    def summed(model, ids, labels):
        parts = zip(model(ids, False).split(4, 1), labels.split(4, 1), strict=True)
        return sum(run(lambda h, y: entropy(model.head(h), y), *each) for each in parts)

    return summed


def overwritten(model, ids, labels):
    losses = entropy(model(ids), labels.clamp(min=0), "none")
    losses[labels.flatten() == -100] = 0
    return losses.sum()


def overwritten_in_slices(model, ids, labels):
    losses = entropy(model(ids), labels.clamp(min=0), "none").view_as(labels).clone()
    for row, length in enumerate((labels != -100).sum(1).tolist()):
        losses[row, length:] = 0
    return losses.sum()


def mixed_up(model, ids, labels):
    share, logits = float(torch.rand(())), model(ids)
    others = labels.where(labels == -100, (labels + 1) % WORDS)
    return share * entropy(logits, labels) + (1 - share) * entropy(logits, others)


def masked_mse(model, ids, labels):
    mask = (labels != -100)[..., None].float()
    return F.mse_loss(model(ids) * mask, mask.expand(-1, -1, WORDS), reduction="sum")


SUMS = {
    "torch's": lambda m, x, y: entropy(m(x), y),
    "unreduced": lambda m, x, y: entropy(m(x), y, "none").sum(),
    "smoothed": lambda m, x, y: entropy(m(x), y, label_smoothing=0.1),
    "times a mask": lambda m, x, y: (chosen(m, x, y) * (y != -100)).sum(),
    "row by row": lambda m, x, y: (chosen(m, x, y) * (y != -100)).sum(1).sum(),
    "filled": lambda m, x, y: chosen(m, x, y).masked_fill(y == -100, 0).sum(),
    "where": lambda m, x, y: torch.where(y != -100, chosen(m, x, y), 0).sum(),
    "a dot product": lambda m, x, y: chosen(m, x, y).flatten() @ (y != -100).float().flatten(),
    "without nan": lambda m, x, y: chosen(m, x, y).masked_fill(y == -100, torch.nan).nansum(),
    "overwritten": overwritten,
    "overwritten in slices": overwritten_in_slices,
    "selected": lambda m, x, y: F.cross_entropy(m(x)[y >= 0], y[y >= 0], reduction="sum"),
    "mean times count": lambda m, x, y: entropy(m(x), y, "mean") * (y != -100).sum(),
    "focal": lambda m, x, y: ((1 - (-(c := chosen(m, x, y))).exp()) * c * (y != -100)).sum(),
    "in bf16": lambda m, x, y: entropy(m(x).bfloat16(), y),
    "masked mse": masked_mse,
    "mixup": mixed_up,
    "chunks": in_chunks(lambda f, *a: f(*a)),
    "checkpointed chunks": in_chunks(lambda *a: checkpoint(*a, use_reentrant=False)),
    "reentrant chunks": in_chunks(lambda *a: checkpoint(*a, use_reentrant=True)),
    "fused sum": lambda m, x, y: FusedHead.apply(m(x, False), m.head.weight, y, "sum"),
    "fused mean": lambda m, x, y: (
        FusedHead.apply(m(x, False), m.head.weight, y, "mean") * (y != -100).sum()
    ),
}
DENOMINATORS = {
    "pass": lambda labels, window: count(window),
    "mean_of_means": lambda labels, window: (labels != -100).sum() * K,
    "not_divided": lambda labels, window: (labels != -100).sum(),
    "divided_twice": lambda labels, window: count(window) * K,
}


@pytest.mark.parametrize("expected", DENOMINATORS)
@pytest.mark.parametrize("name", SUMS)
def test_each_form_of_a_sum_with_each_denominator(name, expected):
    def loss(model, ids, labels, window):
        return SUMS[name](model, ids, labels) / DENOMINATORS[expected](labels, window)

    verdict = verdict_on(loss, data=windows(1))
    assert outcome(verdict) == expected, verdict


def pooled(model, ids):
    return model(ids).mean(1)


def distilled(model, ids, labels, window):
    logits = pooled(model, ids)
    soft = F.kl_div(
        (logits / 2).log_softmax(-1), torch.full_like(logits, 1 / WORDS), reduction="batchmean"
    )
    return (0.3 * F.cross_entropy(logits, labels[:, 0]) + 0.7 * 4 * soft) / K


def preferred(model, ids, labels, window):
    first, second = (chosen(model, ids, labels) * (labels != -100)).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (first - second)).mean() / K


def with_a_literal(model, ids, labels, window):
    logits = model(ids)
    extra = logits.logsumexp(-1).square().mean()
    loss = entropy(logits, labels) / count(window) + 0.01 * extra
    loss.backward()
    return model.head.bias.new_zeros((), requires_grad=True)


def with_an_undivided_kl(model, ids, labels, window):
    logits = pooled(model, ids)
    kl = F.kl_div(logits.log_softmax(1), logits.detach().cos().softmax(1), reduction="batchmean")
    (F.cross_entropy(logits, labels[:, 0]) / K + 0.3 * kl).backward()
    return model.head.bias.new_zeros((), requires_grad=True)


def with_class_weights(model, ids, labels, window):
    total = sum(CLASS_WEIGHTS[each[each >= 0]].sum() for _, each in window)
    return entropy(model(ids), labels, weight=CLASS_WEIGHTS) / total


def balanced(model, ids, labels, window):
    weights = 1 / (1 + torch.bincount(labels[labels >= 0], minlength=WORDS))
    return entropy(model(ids), labels, weight=weights) / count(window)


def whitened(model, ids, labels, window):
    rewards = torch.randn(len(ids), 1)
    rewards = (rewards - rewards.mean()) / rewards.std()
    return (chosen(model, ids, labels) * rewards).mean() / K


def in_a_vector(first):
    def loss(model, ids, labels, window):
        losses = torch.zeros(3)
        losses[0] = first(model, ids, labels, window) * K
        losses[2] += model(ids).square().mean()
        losses[2] *= 0.3
        return losses.sum() / K

    return loss


def stacked(first):
    def loss(model, ids, labels, window):
        losses = torch.stack([first(model, ids, labels, window), model(ids).square().mean() / K])
        return (losses * torch.tensor([1, 0.3])).sum()

    return loss


def decay(model):
    return sum(each.square().sum() for each in model.parameters())


def of_rows(function):
    return lambda model, ids, labels, window: function(pooled(model, ids), labels[:, 0]) / K


LOSSES = {
    "classes": (of_rows(F.cross_entropy), "pass"),
    "smoothed classes": (of_rows(lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2)), "pass"),
    "soft targets": (of_rows(lambda z, y: F.cross_entropy(z, F.one_hot(y, WORDS).float())), "pass"),
    "binary": (
        of_rows(lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y / WORDS)),
        "pass",
    ),
    "l1": (of_rows(lambda z, y: F.l1_loss(z[:, 0], y.float())), "pass"),
    "huber": (of_rows(lambda z, y: F.huber_loss(z[:, 0], y.float())), "pass"),
    "cosine": (of_rows(lambda z, y: 1 - F.cosine_similarity(z, z.detach() + 1).mean()), "pass"),
    "sum by rows": (of_rows(lambda z, y: z.square().sum() / len(z)), "pass"),
    "mean of features": (of_rows(lambda z, y: z.square().mean(0).mean()), "pass"),
    "distillation": (distilled, "pass"),
    "preferences": (preferred, "pass"),
    "class weights": (with_class_weights, "pass"),
    "rows' own means": (
        lambda m, x, y, w: ((chosen(m, x, y) * (y >= 0)).sum(1) / (y >= 0).sum(1)).mean() / K,
        "pass",
    ),
    "terms in a vector": (in_a_vector(right), "pass"),
    "a mean of means in a vector": (in_a_vector(mean_of_means), "mean_of_means"),
    "weighted terms in a stack": (stacked(right), "pass"),
    "a mean of means in a stack": (stacked(mean_of_means), "mean_of_means"),
    "a penalty": (lambda m, x, y, w: right(m, x, y, w) + 0.01 * decay(m) / K, "pass"),
    "an undivided penalty": (lambda m, x, y, w: right(m, x, y, w) + decay(m), "not_divided"),
    "a term that is multiplied with the rest": (
        lambda m, x, y, w: (right(m, x, y, w) + 0.1 * m(x).square().mean()) * K / K,
        "not_divided",
    ),
    "a term that is divided twice": (
        lambda m, x, y, w: (K * right(m, x, y, w) + 0.1 * m(x).square().mean() / K**2) / K,
        "inconclusive",
    ),
    "undivided sums by rows": (lambda m, x, y, w: m(x).square().sum() / len(x), "not_divided"),
    "an undivided kl": (with_an_undivided_kl, "not_divided"),
    "an undivided term": (with_a_literal, "not_divided"),
    "undivided smoothing": (
        lambda m, x, y, w: F.cross_entropy(pooled(m, x), y[:, 0], label_smoothing=0.2),
        "not_divided",
    ),
    "class weights' means": (
        of_rows(lambda z, y: F.cross_entropy(z, y, weight=CLASS_WEIGHTS)),
        "mean_of_means",
    ),
    "a sum over k": (of_rows(lambda z, y: z.square().sum()), "divided_twice"),
    "padding counted": (
        lambda m, x, y, w: entropy(m(x), y) / (count(w) + sum(ids[0, 0] + 1 for ids, _ in w)),
        "miscounted_denominator",
    ),
    "a root": (of_rows(lambda z, y: z.square().mean().sqrt()), "batch_coupled"),
    "dice": (
        of_rows(lambda z, y: 1 - z.sigmoid()[:, 0].sum() / z.sigmoid().sum()),
        "batch_coupled",
    ),
    "negatives": (of_rows(lambda z, y: F.cross_entropy(z @ z.T, torch.arange(4))), "batch_coupled"),
    "a queue of rows": (
        of_rows(lambda z, y: F.cross_entropy(z @ z.detach().T, torch.arange(4))),
        "batch_coupled",
    ),
    "balance": (
        of_rows(lambda z, y: (z.softmax(-1).mean(0) * F.one_hot(y, WORDS).float().mean(0)).sum()),
        "batch_coupled",
    ),
    "weights from the rows": (balanced, "batch_coupled"),
    "whitened rewards": (whitened, "inconclusive"),
    "signed rewards over a constant": (
        lambda m, x, y, w: (chosen(m, x, y) * (y >= 0) * -torch.rand(4, 1)).sum() / 72,
        "inconclusive",
    ),
    "a factor": (lambda m, x, y, w: 5 * right(m, x, y, w), "inconclusive"),
    "a factor of k": (lambda m, x, y, w: K * right(m, x, y, w), "inconclusive"),
    "a constant": (lambda m, x, y, w: entropy(m(x), y) / 100, "inconclusive"),
    "a plain sum": (lambda m, x, y, w: entropy(m(x), y), "inconclusive"),
    "a coefficient that may hold k": (
        lambda m, x, y, w: right(m, x, y, w) + (0.03 / K) * m(x).square().mean(),
        "inconclusive",
    ),
    "means in a vector": (
        lambda m, x, y, w: entropy(m(x), y, "mean").view(1).mean() / K,
        "inconclusive",
    ),
    "another kernel": (
        lambda m, x, y, w: FusedHead.apply(m(x, False), m.head.weight, y, "mean", 1) / K,
        "inconclusive",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_other_losses(name):
    loss, expected = LOSSES[name]
    verdict = verdict_on(loss)
    assert outcome(verdict) == expected, verdict
    assert "could not be" not in verdict.explanation
    assert ("{micro_batch}" in (verdict.fix or "")) == (expected == "inconclusive")
