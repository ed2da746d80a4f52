"""Hooks and attributes of parameters reach the copies, and the user's own state stays."""

import threading

import pytest
import torch

from accum_impls import token_normalized
from accum_impls.verify._model.copies import copy_of
from accum_impls.verify._model.float64 import float64_copy
from tests.support.classifier import checked, classifier, examples, mean_loss

SEEN = []


def halve(parameter):
    parameter.grad.mul_(0.5)


def record(gradient):
    SEEN.append(gradient.norm())


@pytest.mark.parametrize(
    "register",
    [
        lambda p: p.register_hook(lambda g: g.clamp(-0.01, 0.01)),
        lambda p: p.register_hook(lambda g: g + 0.1 * p.detach()),
        lambda p: p.register_post_accumulate_grad_hook(halve),
    ],
)
def test_a_hook_that_acts_on_each_micro_batch_fails(register):
    model = classifier()
    register(model[0].weight)
    verdict = checked(model=model)
    assert (verdict.verdict, "hook on 0.weight" in verdict.explanation) == ("fail", True)


def test_harmless_hooks_pass_and_their_state_stays():
    model, norms, total = classifier(), [], torch.zeros(16)
    mask, note = torch.arange(16) % 2, norms.append
    model[0].bias.register_hook(lambda g: g * mask)
    model[0].bias.register_hook(lambda g: note(total.add_(g).norm()))
    model[0].weight.register_hook(record)
    checked(model=model).assert_passed()
    assert (norms, SEEN, total.any()) == ([], [], False)


def test_the_copies_that_run_makes_have_the_hooks():
    model = classifier()
    model[0].weight.register_hook(lambda g: g.clamp(-1e-4, 1e-4))
    twin, (x, y) = float64_copy(copy_of(model)), examples()
    mean_loss(twin, (x.double(), y)).backward()
    assert twin[0].weight.grad.abs().max() == 1e-4


def test_an_optimizer_in_a_hook_is_refused_and_left_alone():
    model = classifier()
    optimizer, before = torch.optim.Adam([model[0].bias]), model[0].bias.clone()
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(ValueError, match=r"hook on 0\.bias steps it"):
        checked(model=model)
    assert (torch.equal(model[0].bias, before), len(optimizer.state)) == (True, 0)


def test_a_hook_that_cannot_be_carried_is_refused():
    model, lock = classifier(), threading.Lock()

    class Holder:
        bias = model[0].bias

    for hook, reason in (
        (lambda g: g * lock.locked(), "cannot be copied"),
        (lambda g: Holder.bias.data.zero_(), "uses your model itself"),
    ):
        with model[0].bias.register_hook(hook), pytest.raises(ValueError, match=reason):
            checked(model=model)
    assert model[0].bias.all()


def test_a_hook_that_the_strategy_switches_on_is_refused():
    model, is_on = classifier(), False
    model[0].bias.register_hook(lambda g: g.sign() if is_on else g)

    def strategy(model, pieces, objective):
        nonlocal is_on
        is_on = True
        token_normalized(model, pieces, objective)

    with pytest.raises(ValueError, match="shares state"):
        checked(strategy, model)


def test_a_sum_that_is_kept_on_the_parameter():
    def strategy(model, pieces, objective):
        for piece in pieces:
            gradients = torch.autograd.grad(objective.loss(model, piece), [*model.parameters()])
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.total += gradient
        for parameter in model.parameters():
            parameter.grad = parameter.total / 12
            parameter.total.zero_()

    model = classifier()
    for parameter in model.parameters():
        parameter.total = torch.zeros_like(parameter)
    checked(strategy, model).assert_passed()
    assert model[0].bias.total.dtype == torch.float32
