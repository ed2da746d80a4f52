import pytest
import torch
from torch import nn

from accum_impls import Objective, fused, split, token_normalized, with_fp32_sums, with_oom_backoff
from tests.support.hungry import SQUARES, mean_square
from tests.support.objectives import plain_loop, streamed


def dividing_at_the_end(model, micro_batches, objective):
    for batch in micro_batches:
        objective.loss(model, batch).backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= sum(map(objective.count, micro_batches))


def error_in_bf16(strategy, device, k, *, in_the_loss=False):
    torch.manual_seed(0)
    layer = nn.Linear(8, 4).to(device, torch.bfloat16)
    batch = (torch.randn(k, 8) + 1).to(layer.weight)
    mean_square(layer.double(), batch.double()).backward()
    right = layer.weight.grad.clone()
    layer.bfloat16().zero_grad()
    if in_the_loss:
        objective = Objective(lambda _, x: SQUARES.loss(layer, x), SQUARES.count)
        strategy(nn.Linear(1, 1).to(device), split(batch, 1), objective)
    else:
        strategy(layer, split(batch, 1), SQUARES)
    assert not layer.weight._post_accumulate_grad_hooks
    assert layer.weight.grad.dtype == torch.bfloat16
    return (layer.weight.grad - right).norm() / right.norm()


@pytest.mark.parametrize(
    "strategy",
    [
        token_normalized,
        fused,
        streamed,
        with_oom_backoff(token_normalized),
        with_fp32_sums(token_normalized),
        with_fp32_sums(plain_loop),
        with_fp32_sums(dividing_at_the_end),
        with_fp32_sums(streamed),
    ],
)
def test_the_error_does_not_grow_with_k(device, strategy):
    assert error_in_bf16(strategy, device, 512) < 2**-8
    assert error_in_bf16(plain_loop, device, 512) > 0.03


@pytest.mark.parametrize("strategy", [token_normalized, streamed])
def test_nor_for_a_parameter_that_lives_in_the_loss(device, strategy):
    assert error_in_bf16(strategy, device, 512, in_the_loss=True) < 2**-8


def test_a_short_window_keeps_no_second_sum():
    def loss(model, batch):
        has_gradient.append(model.weight.grad is not None)
        return SQUARES.loss(model, batch)

    for k, is_in_fp32 in ((15, False), (16, True)):
        model, has_gradient = nn.Linear(8, 4).bfloat16(), []
        pieces = split(torch.randn(k, 8).bfloat16(), 1)
        token_normalized(model, pieces, Objective(loss, SQUARES.count))
        assert has_gradient[1] != is_in_fp32
