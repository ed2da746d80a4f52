"""`fused` on models that do more than call each layer once."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from accum_impls import Objective, fused, split, token_normalized
from accum_impls.verify.generated.toy import Architecture, ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import PLAIN
from tests.support.toy import RAGGED


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(lambda h: self[2](self[1](h)), self[0](x), use_reentrant=self.reentrant)


class GradientPenalty(nn.Sequential):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]


class PeeksAtItsGradient(nn.Sequential):
    def forward(self, x):
        output = super().forward(x)
        torch.autograd.grad(output.sum(), self[0].weight, retain_graph=True)
        return output


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(3, 4, **options)

    def forward(self, x):
        return self.table((x > 0).long()).sum(-2) * x


def _used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


MODELS = {
    "in-place activation": lambda: nn.Sequential(nn.Linear(4, 4), nn.SiLU(inplace=True)),
    "layer used twice": _used_twice,
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant checkpoint": lambda: Checkpointed(reentrant=True),
    "gradient penalty": lambda: GradientPenalty(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)),
    "autograd.grad in forward": lambda: PeeksAtItsGradient(nn.Linear(4, 4)),
    "subclass": lambda: Doubling(4, 4),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "torch's encoder layer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
    "padding_idx": lambda: Lookup(padding_idx=1),
}
SQUARES = Objective(lambda model, x: (model(x) - 1).square().sum(), lambda x: x.numel())


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_equals_the_full_batch(build, device):
    x = torch.randn(7, 3, 4, dtype=torch.float64, device=device)
    error = error_of(
        lambda model: fused(model, split(x, 2), SQUARES),
        build().to(device),
        x,
        reference=lambda model, batch: (model(batch) - 1).square().mean(),
    )
    assert error < 1e-12


@pytest.mark.parametrize("options", [{"sparse": True}, {"scale_grad_by_freq": True}])
def test_leaves_special_embeddings_to_autograd(options):
    model, pieces, gradients = Lookup(**options), split(torch.randn(7, 3, 4), 2), []
    for strategy in (token_normalized, fused):
        model.zero_grad()
        strategy(model, pieces, SQUARES)
        gradients.append(model.table.weight.grad)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_hook_on_a_weight_sees_every_gradient():
    model, seen = nn.Linear(4, 4), []
    model.weight.register_hook(lambda grad: seen.append(grad.clone()))
    fused(model, split(torch.randn(6, 4), 2), SQUARES)
    assert len(seen) == 3
    torch.testing.assert_close(sum(seen), model.weight.grad)


class _NewTensors(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(each.alias_info for each in func._schema.returns)
        self.count += is_new and isinstance(result, torch.Tensor) and result.numel() == self.size
        return result


def test_makes_no_temporary_the_size_of_a_weight():
    model = ToyLM(Architecture(vocabulary=101, blocks=()))

    def made_by(strategy):
        model.zero_grad()
        with _NewTensors(model.lm_head.weight.numel()) as watcher:
            strategy(model, split(make_batch(RAGGED), 1), PLAIN)
        return watcher.count

    assert made_by(token_normalized) == 2 * len(RAGGED)
    assert made_by(fused) == 2  # the embedding's and the head's own .grad


def test_restores_the_model_after_an_error():
    model = ToyLM()

    def broken(model, batch):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fused(model, [make_batch(RAGGED)], Objective(broken, lambda batch: 1))
    assert not any("forward" in vars(module) for module in model.modules())
