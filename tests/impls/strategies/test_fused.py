"""`fused` on models that do more than call each layer once."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accum_impls import Objective, fused, split, token_normalized
from accum_impls.verify._cases.toy_model import Architecture, ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.new_tensors import NewTensors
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


class GradientInBackward(nn.Sequential):
    """As an implicit layer does, it differentiates a side graph while backward runs."""

    def __init__(self, of_weight):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self.of_weight = of_weight

    def forward(self, x):
        start = x.clone().requires_grad_()
        side, hidden = self[0](start).tanh(), self[0](x)

        def correct(grad):
            wanted = (start, self[0].weight) if self.of_weight else (start,)
            return grad + torch.autograd.grad(side, wanted, grad)[0]

        hidden.register_hook(correct)
        return self[1](hidden)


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
    "autograd.grad in backward": lambda: GradientInBackward(of_weight=False),
    "the same, of the weight": lambda: GradientInBackward(of_weight=True),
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


def _halving(grads):
    return tuple(None if each is None else each / 2 for each in grads)


def _on_the_node(layer):
    layer.node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    layer.node.register_prehook(_halving)


def _during_forward(layer):
    def add(module, args):
        if not module.weight._backward_hooks:
            module.weight.register_hook(lambda grad: grad / 2)

    layer.register_forward_pre_hook(add)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Full backward hook")
@pytest.mark.parametrize(
    "attach",
    [
        _on_the_node,
        _during_forward,
        lambda layer: layer.register_backward_hook(lambda m, given, _: _halving(given)),
        lambda layer: layer.register_full_backward_pre_hook(lambda m, grads: _halving(grads)),
    ],
)
def test_a_hook_that_changes_a_gradient_is_honoured(attach):
    model, pieces, gradients = nn.Linear(4, 4), split(torch.randn(6, 4), 2), []
    token_normalized(model, pieces, SQUARES)
    plain = model.weight.grad
    attach(model)
    for strategy in (token_normalized, fused):
        model.zero_grad()
        strategy(model, pieces, SQUARES)
        gradients.append(model.weight.grad)
    torch.testing.assert_close(gradients, [plain / 2] * 2)


def test_makes_no_temporary_the_size_of_a_weight():
    model = ToyLM(Architecture(vocabulary=101, blocks=()))

    def made_by(strategy):
        model.zero_grad()
        with NewTensors(model.lm_head.weight.numel()) as watcher:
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", [lambda: Checkpointed(False), lambda: GradientPenalty(*layers())])
def test_under_autocast_it_gives_autograds_gradient_in_fp32(build, dtype, device):
    def gradient(strategy):
        model.zero_grad()
        with torch.autocast(device, dtype):
            strategy(model, split(batch, 2), squares)
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.ndim == 2])

    model, batch = build().to(device), torch.randn(40, 4, device=device)
    squares = Objective(lambda model, x: model(x).float().square().sum(), len)
    due, got = gradient(token_normalized), gradient(fused)
    assert got.dtype == torch.float32
    assert (got - due).norm() < torch.finfo(dtype).eps * due.norm()


def layers():
    return nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)


def test_under_autocast_a_later_pass_makes_no_fp32_temporary_and_no_cast():
    def new_tensors(strategy, passes):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), NewTensors(7 * 11) as seen:
            strategy(model, [torch.randn(2, 7)] * passes, sums)
        return seen.count

    model, sums = nn.Linear(7, 11), Objective(lambda model, x: model(x).float().sum(), len)
    assert new_tensors(fused, 5) - new_tensors(fused, 4) == 1  # the product, in bf16
    assert new_tensors(token_normalized, 5) - new_tensors(token_normalized, 4) == 2


class Gated(nn.Module):
    """`meddle` gets the gate, the product and the result."""

    def __init__(self, meddle=lambda *_: 0):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(4, 4) for _ in range(3))
        self.meddle = meddle

    def forward(self, x):
        product = (gate := nn.functional.silu(self.gate(x))) * self.up(x)
        extra = self.meddle(gate, product, None)
        result = self.down(product)
        return result + extra + self.meddle(gate, product, result)


MEDDLING = {
    "nothing": lambda gate, product, result: 0,
    "another use": lambda gate, product, result: gate * product,
    "in place": lambda gate, product, result: 0 if result is not None else 0 * product.mul_(3),
    "unseen": lambda gate, product, result: (
        0 if result is not None else product.detach().mul_(3) * 0
    ),
    "through data": lambda gate, product, result: 0 * product.data.clamp_(min=0),
    "the gate's data": lambda gate, product, result: 0 * gate.data.clamp_(min=0),
    "a penalty": lambda gate, product, result: (
        0
        if result is None
        else torch.autograd.grad(result.square().sum(), gate, create_graph=True)[0]
    ),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_an_input_that_is_made_again_in_backward_is_the_same(meddle):
    squares, batch = (
        Objective(lambda model, x: model(x).square().sum(), len),
        torch.randn(6, 4).double(),
    )
    step = lambda model: fused(model, split(batch, 2), squares)  # noqa: E731
    mean = lambda model, batch: squares.loss(model, batch) / 6  # noqa: E731
    assert error_of(step, Gated(meddle), batch, mean) < 1e-12


@pytest.mark.parametrize(("strategy", "kept"), [(token_normalized, True), (fused, False)])
def test_a_gate_and_its_product_are_not_kept(strategy, kept):
    def note(gate, product, result):
        storages[:] = [weakref.ref(each.untyped_storage()) for each in (gate, product)]
        return 0

    def loss(model, x):
        total = model(x).sum()
        assert [each() is not None for each in storages] == [kept] * 2
        return total

    storages = []
    strategy(Gated(note), [torch.randn(2, 4)], Objective(loss, len))
