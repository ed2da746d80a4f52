"""Each way to write a loss is exact in each framework, or is refused before the first update."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.trainers import (
    WORDS,
    Job,
    Net,
    Recorder,
    in_accelerate,
    in_lightning,
    in_trainer,
    make_rows,
    token_mean,
)

CLASS_WEIGHTS = torch.linspace(0.05, 3, WORDS)


def flat(logits, batch):
    return logits.flatten(0, 1), batch["labels"].flatten()


def entropies(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def mask(batch):
    return batch["labels"] != -100


def masked_mean(values, batch):
    return (values * mask(batch)).sum() / mask(batch).sum()


def regression(logits, batch):
    return F.mse_loss(logits.mean((1, 2)), batch["y"])


def by_row(logits, batch, weights):
    return (entropies(logits, batch) * weights[:, None]).mean()


def sometimes(logits, batch, _=None, loss=F.mse_loss):
    chosen = batch["y"] > 0
    extra = loss(logits[chosen, 0, 0], batch["y"][chosen]) if chosen.any() else 0
    return token_mean(logits, batch) + extra


def in_chunks(logits, batch, _):
    pairs = zip(*(each.split(5) for each in flat(logits, batch)), strict=True)
    return sum(F.cross_entropy(*each, reduction="sum") for each in pairs) / mask(batch).sum()


def row_by_row(logits, batch, _):
    targets = batch["input_ids"]
    return torch.stack([F.cross_entropy(logits[n], targets[n]) for n in range(len(logits))]).mean()


def penalty(model):
    return 0.01 * sum(each.pow(2).sum() for each in model.parameters())


EXACT = {
    "token mean": token_mean,
    "a coefficient": lambda o, b, m: token_mean(o, b) * (1 / 3),
    "class weights": lambda o, b, m: F.cross_entropy(*flat(o, b), CLASS_WEIGHTS.to(o)),
    "label smoothing": lambda o, b, m: F.cross_entropy(*flat(o, b), label_smoothing=0.1),
    "both": lambda o, b, m: F.cross_entropy(*flat(o, b), CLASS_WEIGHTS.to(o), label_smoothing=0.1),
    "classes second": lambda o, b, m: F.cross_entropy(o.transpose(1, 2), b["labels"]),
    "soft labels": lambda o, b, m: F.cross_entropy(o[:, 0], o[:, 1].detach().softmax(-1)),
    "selected": lambda o, b, m: F.cross_entropy(o[mask(b)], b["labels"][mask(b)]),
    "selected items": lambda o, b, m: entropies(o, b)[mask(b)].mean(),
    "masked": lambda o, b, m: masked_mean(entropies(o, b), b),
    "divided inside": lambda o, b, m: (entropies(o, b) / mask(b).sum()).sum(),
    "clamped": lambda o, b, m: entropies(o, b).sum() / mask(b).sum().clamp(min=1),
    "mean over a mean": lambda o, b, m: entropies(o, b).mean() / mask(b).float().mean(),
    "sum over rows": lambda o, b, m: F.cross_entropy(*flat(o, b), reduction="sum") / len(o),
    "row means": lambda o, b, m: (entropies(o, b).sum(1) / mask(b).sum(1).clamp(min=1)).mean(),
    "row weights": lambda o, b, m: by_row(o, b, b["y"]),
    "one minus a mean": lambda o, b, m: 1 - F.cosine_similarity(o[:, 0], o[:, 1]).mean(),
    "a mask for all features": lambda o, b, m: (o**2 * mask(b)[..., None]).sum() / mask(b).sum(),
    "a mask over its mean": lambda o, b, m: (
        o[..., 0].abs() * (mask(b) / mask(b).to(o).mean())
    ).mean(),
    "rows first": lambda o, b, m: (o[:, 0] ** 2).mean(0).sum(),
    "a term for some rows": sometimes,
    "an unused weight": lambda o, b, m: token_mean(o, b) + regression(o, b) + 0 * m.log_scale.sum(),
    "a weight that equals the rows": lambda o, b, m: 2.0 * regression(o, b),
    "chunks": in_chunks,
    "row by row": row_by_row,
    "mse": lambda o, b, m: regression(o, b),
    "l1": lambda o, b, m: F.l1_loss(o[mask(b)][:, 0], b["input_ids"][mask(b)].to(o)),
    "bce": lambda o, b, m: F.binary_cross_entropy_with_logits(o[..., 0], mask(b).to(o)),
    "kl": lambda o, b, m: F.kl_div(
        o[:, 0].log_softmax(-1), o[:, 1].detach().softmax(-1), reduction="batchmean"
    ),
    "ctc": lambda o, b, m: F.ctc_loss(
        o.transpose(0, 1).log_softmax(-1), b["input_ids"][:, :2], [7] * len(o), [2] * len(o)
    ),
    "z-loss": lambda o, b, m: token_mean(o, b) + 0.1 * masked_mean(o.logsumexp(-1) ** 2, b),
    "a penalty": lambda o, b, m: token_mean(o, b) + penalty(m),
    "a learned weight": lambda o, b, m: token_mean(o, b) * (-m.log_scale).exp() + m.log_scale,
    "two counts": lambda o, b, m: token_mean(o, b) - 0.5 * regression(o, b),
    "two counts, a penalty": lambda o, b, m: regression(o, b) + token_mean(o, b) + penalty(m),
}


def negatives(logits, batch, _):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))


def dice(logits, batch, _):
    chances = logits.transpose(1, 2).sigmoid()
    return (1 - (chances * mask(batch)[:, None]).sum((0, 2)) / chances.sum((0, 2))).mean()


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()
            ctx.save_for_backward(*torch.autograd.grad(loss, logits))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None


def kernel(logits, batch, _):
    return Kernel.apply(*flat(logits, batch))


REFUSED = {
    "negatives": (negatives, "depends on other rows"),
    "centred": (lambda o, b, m: token_mean(o - o.mean(0), b), "depends on other rows"),
    "dice of the batch": (dice, "depends on other rows"),
    "hardest rows": (lambda o, b, m: entropies(o, b).sum(1).topk(1)[0].mean(), "other rows"),
    "root": (lambda o, b, m: regression(o, b).sqrt(), "ends in Sqrt"),
    "a sum": (lambda o, b, m: entropies(o, b).sum(), "not seen to be divided"),
    "a constant": (lambda o, b, m: entropies(o, b).sum() / 512, "not seen to be divided"),
    "a summed term": (lambda o, b, m: regression(o, b) + 0.1 * o.pow(2).sum(), "Term 2"),
    "a batch's weight": (lambda o, b, m: regression(o, b) * b["y"].abs().max(), "follows the"),
    "learned weights on two counts": (
        lambda o, b, m: token_mean(o, b) * m.log_scale.exp() + regression(o, b),
        "learned weights",
    ),
    "whitened": (lambda o, b, m: by_row(o, b, (b["y"] - b["y"].mean()) / b["y"].std()), "normal"),
    "relative weights": (
        lambda o, b, m: by_row(o, b, b["y"].abs() / b["y"].abs().mean()),
        "normal",
    ),
    "a batch's class weights": (
        lambda o, b, m: F.cross_entropy(*flat(o, b), b["input_ids"][0, 0] + CLASS_WEIGHTS),
        "class weights change",
    ),
    "one of two like terms": (lambda o, b, m: sometimes(o, b) + regression(o, b), "lacks in"),
    "a mean times its rows": (lambda o, b, m: regression(o, b) * len(o), "makes it a sum"),
    "a sum of rows": (lambda o, b, m: sum(each.pow(2).mean() for each in o), "sum over its rows"),
    "a penalty by rows": (lambda o, b, m: regression(o, b) + penalty(m) / len(o), "number of rows"),
    "a mean for each class": (
        lambda o, b, m: ((o[..., 0] * mask(b)).sum(0) / mask(b).sum(0).clamp(min=1)).mean(),
        "pairs its rows|other rows",
    ),
    "a padded count": (lambda o, b, m: entropies(o, b).sum() / b["input_ids"].sum(), "not seen"),
    "a kernel": (kernel, "Kernel, which hides its count.*count="),
}


@pytest.fixture
def updates(monkeypatch):
    made, step = [], Recorder.step
    monkeypatch.setattr(Recorder, "step", lambda *a, **k: (step(*a, **k), made.append(1))[0])
    return made


@pytest.mark.parametrize("name", EXACT)
def test_is_exact(train, name):
    assert Job(EXACT[name]).error(train) < 1e-6


def test_is_wrong_without_it(train):
    assert Job(rows=make_rows(empty=()), options=None).error(train) > 0.1


@pytest.mark.parametrize("name", ["token mean", "class weights", "masked", "two counts"])
def test_one_row_in_each_micro_batch(train, name):
    assert Job(EXACT[name], micro_batch=1, k=5).error(train) < 1e-6


@pytest.mark.parametrize("name", ["token mean", "class weights", "masked", "two counts"])
def test_the_first_micro_batch_has_no_targets(train, name):
    assert Job(EXACT[name], make_rows(empty=(0, 1, 6, 7))).error(train) < 1e-6


def test_a_window_without_targets_has_no_gradient(train):
    steps = train(Job(EXACT["masked"], make_rows(12, empty=range(6))))
    assert not steps[0].any()
    assert steps[1].isfinite().all()


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_before_the_first_update(train, name, updates):
    loss, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        train(Job(loss, make_rows(empty=())))
    assert not updates


@pytest.mark.parametrize("name", ["negatives", "dice of the batch", "a mean for each class"])
def test_is_refused_with_one_row_in_each_micro_batch(name):
    with pytest.raises(ValueError, match="pairs its rows"):
        in_accelerate(Job(REFUSED[name][0], make_rows(empty=()), micro_batch=1))


@pytest.mark.parametrize("name", ["negatives", "root", "a sum", "a kernel"])
def test_a_window_of_one_micro_batch_is_left_as_it_is(train, name):
    assert Job(REFUSED[name][0], make_rows(8, empty=()), micro_batch=4, k=1).error(train) < 1e-6


def test_count_serves_a_loss_that_hides_its_own(train):
    assert Job(kernel, options={"count": lambda batch: mask(batch).sum()}).error(train) < 1e-6


def test_batch_norm_is_refused_unless_it_is_frozen_or_unused(train):
    model = Net()
    model.mix = nn.Sequential(model.mix, nn.BatchNorm1d(7))
    with pytest.raises(ValueError, match=r"mix\.1 is a BatchNorm"):
        train(Job(model=model))
    model = Net()
    model.mix = nn.Sequential(model.mix, nn.BatchNorm1d(7).eval())
    model.mix[1].train = lambda *_: None
    model.unused = nn.BatchNorm1d(7).requires_grad_(False)
    assert Job(model=model).error(train) < 1e-6


def two_heads(logits, batch, _):
    return token_mean(logits, batch) + token_mean(logits, {"labels": batch["input_ids"]})


def rows_whose_counts_part_later():
    rows = make_rows(empty=())
    for row in rows[:2]:
        row["labels"] = row["labels"].clamp(min=0)
    return rows


def test_trainer_runs_a_window_again_whose_counts_part():
    assert Job(two_heads, rows_whose_counts_part_later()).error(in_trainer) < 1e-6


@pytest.mark.parametrize("train", [in_lightning, in_accelerate])
def test_the_others_name_the_option_for_it(train, updates):
    with pytest.raises(ValueError, match="separate_terms=True"):
        train(Job(two_heads, rows_whose_counts_part_later()))
    assert not updates
    job = Job(two_heads, rows_whose_counts_part_later(), options={"separate_terms": True})
    assert job.error(train) < 1e-6


@pytest.mark.parametrize("train", [in_lightning, in_accelerate])
def test_a_second_division_by_k_is_refused(train):
    with pytest.raises(ValueError, match="divided by 3, which is also"):
        train(Job(lambda o, b, m: token_mean(o, b) / 3))


@pytest.mark.parametrize("train", [in_trainer, in_lightning])
@pytest.mark.parametrize("name", ["token mean", "a penalty", "two counts"])
def test_the_logged_loss_is_the_windows_mean(train, name):
    job = Job(EXACT[name], make_rows(empty=() if name == "two counts" else (2, 3)))
    _, expected = job.full_batch()
    train(job)
    assert job.logged == pytest.approx(expected, abs=1e-4)
