import pytest
import torch
from torch import nn

from accum_impls import fused, split, token_normalized, with_fp32_sums
from tests.support.hungry import SQUARES, mean_square


@pytest.mark.parametrize("inner", [token_normalized, fused])
def test_the_error_does_not_grow_with_k(device, inner):
    model = nn.Linear(8, 4).to(device, torch.bfloat16)
    batch = (torch.randn(512, 8) + 1).to(model.weight)
    mean_square(model.double(), batch.double()).backward()
    right, errors = model.weight.grad.clone(), []
    model.bfloat16()
    for strategy in (with_fp32_sums(inner), inner):
        model.zero_grad()
        strategy(model, split(batch, 1), SQUARES)
        errors.append((model.weight.grad - right).norm() / right.norm())
    assert errors[0] < 2**-8 < 0.03 < errors[1]
    assert not model.weight._post_accumulate_grad_hooks
