import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from accum_impls import Objective, WholeBatchObjective, grad_cached, split, token_normalized
from tests.support.judging import error_of
from tests.support.whole_batch import (
    CONTRASTIVE,
    Towers,
    contrastive_loss,
    in_batch_negatives,
    pairs,
)


def gradient_of(model):
    gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    model.zero_grad()
    return gradient


@given(rows=st.integers(2, 12), size=st.integers(1, 12))
def test_a_contrastive_loss_equals_the_full_batch(device, rows, size):
    batch = pairs(rows, device)

    def step(model):
        result = grad_cached(model, split(batch, size), CONTRASTIVE)
        assert result.loss.item() == pytest.approx(contrastive_loss(model, batch).item())

    assert error_of(step, Towers().to(device), batch, contrastive_loss) < 1e-12


def test_no_weighting_does_that():
    batch = pairs(8)
    summed = Objective(
        lambda m, b: contrastive_loss(m, b) * len(b["query"]), lambda b: len(b["query"])
    )
    error = error_of(
        lambda m: token_normalized(m, split(batch, 2), summed), Towers(), batch, contrastive_loss
    )
    assert error > 0.1


def test_dropout_is_replayed_and_the_random_state_moves_on_once(device):
    model, pieces = Towers(dropout=0.5).to(device).double(), split(pairs(8, device), 3)
    torch.manual_seed(1)
    parts = [model(each) for each in pieces]
    in_batch_negatives({name: torch.cat([p[name] for p in parts]) for name in parts[0]}).backward()
    right, next_draw = gradient_of(model), torch.rand(1, device=device)
    torch.manual_seed(1)
    grad_cached(model, pieces, CONTRASTIVE)
    assert (gradient_of(model) - right).norm() < 1e-12 * right.norm()
    assert torch.rand(1, device=device) == next_draw


def test_autocast_a_scaler_and_a_temperature_in_the_loss(device):
    model, batch = Towers().to(device), {n: v.float() for n, v in pairs(8, device).items()}
    model.temperature = nn.Parameter(torch.tensor(2.0, device=device))

    def loss(encoded):
        return in_batch_negatives(encoded | {"query": encoded["query"] * model.temperature})

    loss(model(batch)).backward()
    right, scaler = gradient_of(model), torch.amp.GradScaler(device, init_scale=64)
    with torch.autocast(device, torch.float16):
        grad_cached(
            model, split(batch, 2), WholeBatchObjective(CONTRASTIVE.encode, loss), scaler=scaler
        )
    assert (gradient_of(model) / 64 - right).norm() < 0.005 * right.norm()


def test_a_routers_balance_loss_is_exact_in_the_whole_batch_form():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(5, 3), nn.Linear(5, 15)

        def forward(self, batch):
            shares = self.router(batch["query"]).softmax(-1)
            share, chosen = shares.max(-1)
            outputs = self.experts(batch["query"]).view(-1, 3, 5)[range(len(chosen)), chosen]
            return (share[:, None] * outputs - batch["passage"]).square().mean(1), shares, chosen

    def loss(encoded):
        errors, shares, chosen = encoded
        return errors.mean() + 3 * F.one_hot(chosen, 3).to(shares).mean(0) @ shares.mean(0)

    batch, objective = pairs(12), WholeBatchObjective(lambda model, batch: model(batch), loss)
    by_piece = Objective(lambda m, b: loss(m(b)), lambda b: 1)
    errors = [
        error_of(step, Experts(), batch, lambda model, batch: loss(model(batch)))
        for step in (
            lambda model: grad_cached(model, split(batch, 3), objective),
            lambda model: token_normalized(model, split(batch, 3), by_piece),
        )
    ]
    assert errors[0] < 1e-12 < 0.01 < errors[1]


def test_running_statistics_see_each_micro_batch_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    grad_cached(
        model, split(torch.randn(6, 2), 2), WholeBatchObjective(lambda m, b: m(b), torch.std)
    )
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Objective(len, len), "takes a WholeBatchObjective"),
        (WholeBatchObjective(lambda m, b: m(b).sum(), torch.sum), "first dimension"),
        (WholeBatchObjective(lambda m, b: m(b).T, torch.sum), "cannot be joined"),
    ],
)
def test_a_wrong_objective_is_told_why(objective, message):
    with pytest.raises((TypeError, ValueError), match=message):
        grad_cached(nn.Linear(2, 2), split(torch.ones(5, 2), 3), objective)


class Noisy(nn.Linear):
    def __init__(self, draw):
        super().__init__(3, 3)
        self.draw, self.calls = draw, 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * (1 + 0.01 * self.draw(self)))


SPREAD = WholeBatchObjective(lambda model, x: model(x), torch.std)


@pytest.mark.parametrize(
    "draw", [lambda _: numpy.random.rand(), lambda _: random.random(), lambda model: model.calls]
)
def test_draws_and_counters_are_replayed(draw):
    model, pieces, gradients = Noisy(draw).double(), split(torch.randn(6, 3).double(), 2), []
    for step in (
        lambda: torch.cat([model(each) for each in pieces]).std().backward(),
        lambda: grad_cached(model, pieces, SPREAD),
    ):
        numpy.random.seed(0), random.seed(0)
        model.calls = 0
        step()
        gradients.append((gradient_of(model), numpy.random.rand(), model.calls))
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    "draw",
    [
        lambda _, own=numpy.random.default_rng(0): own.random(),  # noqa: B008
        lambda _, own=torch.Generator(): torch.rand((), generator=own),  # noqa: B008
        lambda _, steps=itertools.count(): next(steps),  # noqa: B008
        lambda _: torch.is_grad_enabled(),
    ],
)
def test_what_cannot_be_replayed_is_an_error(draw):
    with pytest.raises(ValueError, match="second encoding differs by"):
        grad_cached(Noisy(draw), split(torch.randn(6, 3), 2), SPREAD)


def test_other_rounding_in_the_second_pass_is_no_error():
    def encode(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float() * (1 + 2**-8 * torch.is_grad_enabled())

    model = nn.Linear(3, 3)
    grad_cached(model, split(torch.randn(6, 3), 2), WholeBatchObjective(encode, torch.std))
    assert model.weight.grad.any()


def test_the_generators_of_all_cards_are_replayed(monkeypatch):
    """With offloaded or dispatched layers, the first parameter is not where the model computes."""
    cards = [0, 0]

    def draw(_):
        cards[1] += 1
        return cards[1]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: list(cards))
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda kept: cards.__setitem__(1, kept[1]))
    grad_cached(Noisy(draw), split(torch.randn(6, 3), 2), SPREAD)
    assert cards == [0, 3]
