import pytest
import torch
from torch import nn

from accum_impls.verify._cases.losses import mean_cross_entropy
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from accum_impls.verify._comparison import distance
from accum_impls.verify._model.float64 import float64_copy, recomputing
from accum_impls.verify._oracle import full_batch
from tests.support.toy import RAGGED


def test_the_oracle_gives_the_textbook_gradient():
    model, x = nn.Linear(3, 1, bias=False), torch.randn(5, 3, dtype=torch.float64)
    oracle = full_batch(float64_copy(model), lambda m: m(x).square().mean(), "fp64")
    by_hand = 2 / 5 * model.weight.double() @ x.T @ x
    torch.testing.assert_close(oracle.gradient["weight"], by_hand, rtol=1e-14, atol=0)
    assert (model.weight.dtype, model.weight.grad) == (torch.float32, None)


class CastsItself(nn.Linear):
    def forward(self, x):
        return super().forward(x).float().to(torch.float32).softmax(-1, dtype=torch.float32)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_float64_copy_ignores_casts_to_fp32(recompute):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([CastsItself(3, 3)])

        def forward(self, x):
            return self.blocks[0](x)

    twin, x = float64_copy(Stack(), recompute=recompute), torch.randn(4, 3, dtype=torch.float64)
    oracle = full_batch(twin, lambda m: m(x)[:, 0].sum(), "fp64")
    plain = full_batch(
        twin, lambda m: nn.Linear.forward(m.blocks[0], x).softmax(-1)[:, 0].sum(), "fp64"
    )
    assert distance(oracle.gradient, plain.gradient).relative < 1e-15
    assert torch.get_default_dtype() == torch.float32


def test_recomputing_changes_no_value():
    model, batch = ToyLM(), make_batch(RAGGED)
    plain = full_batch(model, lambda m: mean_cross_entropy(m, batch), "fp32")
    with recomputing(model):
        lean = full_batch(model, lambda m: mean_cross_entropy(m, batch), "fp32")
    torch.testing.assert_close(lean.gradient, plain.gradient, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())


def test_fp16_lowers_its_scale_until_nothing_overflows():
    x = torch.full((1, 1), 100.0)
    result = full_batch(nn.Linear(1, 1), lambda m: m(x).float().sum(), "fp16")
    assert result.gradient["weight"].item() == 100
