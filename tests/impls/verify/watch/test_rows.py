"""Whether rows interact is followed through the model's own operations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accum_impls import verify
from tests.impls.verify.watch.loops import (
    WIDTH,
    WORDS,
    Layer,
    Model,
    count,
    entropy,
    outcome,
    train,
    verdict_on,
    windows,
)


def block(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 8, **options)


def experts(x, router, *layers):
    flat = x.flatten(0, 1)
    gates, chosen = router(flat).softmax(-1).max(-1)
    mixed = torch.zeros_like(flat)
    for number, layer in enumerate(layers):
        (own,) = torch.where(chosen == number)
        mixed.index_add_(0, own, layer(flat[own]) * gates[own, None])
    return mixed.view_as(x)


def attention(x, distances):
    places = torch.arange(x.shape[1])
    bias = distances((places[:, None] - places).abs())[..., 0]
    return (x @ x.mT + bias).softmax(-1) @ x


def on_channels(layer):
    return Layer(lambda x, own: own(x.mT).mT, layer)


def recomputed(layer):
    return Layer(lambda x, own: checkpoint(own, x, use_reentrant=False), layer)


APART = {
    "attention": lambda: block(batch_first=True),
    "time first": lambda: Layer(lambda x, own: own(x.transpose(0, 1)).transpose(0, 1), block()),
    "attention by hand": lambda: Layer(attention, nn.Embedding(32, 1)),
    "convolution": lambda: on_channels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "group norm": lambda: on_channels(nn.GroupNorm(2, WIDTH)),
    "instance norm": lambda: on_channels(nn.InstanceNorm1d(WIDTH)),
    "frozen batch norm": lambda: on_channels(nn.BatchNorm1d(WIDTH).eval()),
    "rms norm": lambda: nn.RMSNorm(WIDTH),
    "gru": lambda: Layer(lambda x, own: own(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "experts": lambda: Layer(experts, *(nn.Linear(WIDTH, n) for n in (2, WIDTH, WIDTH))),
    "a row's own mean": lambda: Layer(lambda x: x - x.mean(1, keepdim=True) + x.cumsum(1)),
    "a checkpoint": lambda: recomputed(block(batch_first=True)),
}
TOGETHER = {
    "batch norm": lambda: on_channels(nn.BatchNorm1d(WIDTH)),
    "as a function": lambda: Layer(lambda x: F.batch_norm(x.mT, None, None, training=True).mT),
    "centred": lambda: Layer(lambda x: x - x.mean((0, 1))),
    "centred at each position": lambda: Layer(lambda x: x - x.mean(0)),
    "scaled by the whole": lambda: Layer(lambda x: x / x.std()),
    "attention over the wrong axis": block,
    "a neighbour": lambda: Layer(lambda x, own: own(x + x.roll(1, 0)), block(batch_first=True)),
    "in a checkpoint": lambda: recomputed(Layer(lambda x: x - x.mean((0, 1)))),
}


@pytest.mark.parametrize("length", [4, 8])  # as many positions as rows, or a multiple
@pytest.mark.parametrize("name", APART)
def test_layers_that_keep_rows_apart_are_followed_and_pass(name, length):
    with verify.watch() as watched:
        train(Model(APART[name]()), data=windows(1, length=length))
    watched.verdict.assert_passed()
    assert [each for each in watched.not_exercised if "interact" in each] == [
        "rows that interact only through values without a gradient"
    ]


@pytest.mark.parametrize("name", TOGETHER)
def test_layers_that_mix_rows_fail(name):
    verdict = verdict_on(model=Model(TOGETHER[name]()), data=windows(1))
    assert outcome(verdict) == "batch_coupled"
    assert verdict.layer == ("middle.layers.0" if name == "batch norm" else None)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_whose_inputs_have_time_first_passes(rows):
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), block(), nn.Linear(WIDTH, WORDS))
    verdict_on(
        lambda model, ids, labels, window: entropy(model(ids.T), labels.T) / count(window),
        model,
        data=windows(1, rows=rows),
    ).assert_passed()


def test_targets_that_all_lie_in_one_row_pass():
    def loss(model, ids, labels, window):
        return F.cross_entropy(model(ids)[0], ids[0]) / len(window)

    verdict_on(loss, Model(block(batch_first=True))).assert_passed()


def test_micro_batches_of_one_row_say_that_they_show_nothing_of_it():
    with verify.watch() as watched:
        train(Model(), data=windows(1, rows=1))
    assert any(each.startswith("rows that interact: no") for each in watched.not_exercised)
