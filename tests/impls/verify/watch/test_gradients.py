"""Loops that put more into a step's gradient than its window's sum, or less."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import verify
from tests.impls.verify.watch.loops import (
    K,
    Model,
    outcome,
    right,
    train,
    verdict_on,
    windows,
)


def adversaries(order):
    """Each letter is a backward pass, a step or a clearing, in capitals for the generator."""
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    first, second = (torch.optim.Adam(each.parameters()) for each in (generator, critic))

    def of_the_critic():
        (F.softplus(critic(generator(torch.randn(5, 4)).detach())).mean() / K).backward()

    def of_the_generator():
        (F.softplus(-critic(generator(torch.randn(5, 4)))).mean() / K).backward()

    actions = {"b": of_the_critic, "s": second.step, "c": second.zero_grad}
    actions |= {"B": of_the_generator, "S": first.step, "C": first.zero_grad}
    with verify.watch() as watched:
        for letter in order * 3:
            actions[letter]()
    return watched.verdict


@pytest.mark.parametrize(
    ("order", "expected"),
    [("cbbbsCBBBS", "pass"), ("bbbscBBBSC", "stale_gradients"), ("bBbBbBsScC", "inconclusive")],
)
def test_a_critic_must_not_keep_the_generators_gradient(order, expected):
    assert outcome(adversaries(order)) == expected


def test_a_hook_that_clamps_is_clipping():
    model = Model()
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
    assert outcome(verdict_on(model=model)) == "clipped_per_micro_batch"


@pytest.mark.parametrize(("places", "expected"), [(K, "clipped_per_micro_batch"), (1, "pass")])
def test_clamping_by_hand(places, expected):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    with verify.watch() as watched:
        for window in windows():
            for number, (ids, labels) in enumerate(window):
                right(model, ids, labels, window).backward()
                for each in model.parameters() if number >= K - places else ():
                    each.grad.clamp_(-0.01, 0.01)
            optimizer.step()
            optimizer.zero_grad()
    assert outcome(watched.verdict) == expected


def test_a_backward_pass_for_the_last_micro_batch_only_loses_the_others():
    def loss(model, ids, labels, window):
        return [F.cross_entropy(model(ids)[:, 0], labels[:, 0]) / K for _ in range(K)][-1]

    with verify.watch() as watched:
        train(Model(), loss, windows(3, k=1))
    assert outcome(watched.verdict) == "gradients_lost"
