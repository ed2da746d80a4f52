"""The chunked head is exact or steps aside with one warning, whatever the model is called."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import causal_lm, fused, split, split_by_tokens, token_normalized
from accum_impls._core.buffer_pool import current_pool, using_pool
from accum_impls._lm import chunked_head
from accum_impls.verify._cases.losses import inputs_of
from accum_impls.verify._cases.toy_model import Architecture, ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.new_tensors import NewTensors
from tests.support.toy import RAGGED


class Variant(ToyLM):
    """`after` changes the logits; `extra` adds to the loss."""

    def __init__(self, after=None, extra=None, label_smoothing=0.0):
        super().__init__()
        self.after, self.extra, self.label_smoothing = after, extra, label_smoothing
        self.drift = nn.Parameter(torch.zeros(()))

    def forward(self, input_ids, attention_mask, noise, labels=None):
        hidden = self.hidden(input_ids, attention_mask, noise)
        logits = self.lm_head(hidden)
        logits = self.after(logits) if self.after else logits
        if labels is None:
            return {"logits": logits}
        chosen = labels[:, 1:] != -100
        predicted = logits[:, :-1][chosen]
        loss = F.cross_entropy(
            predicted, labels[:, 1:][chosen], label_smoothing=self.label_smoothing
        )
        if self.extra:
            loss = loss + self.extra(self, predicted, hidden[:, :-1][chosen])
        return {"loss": loss, "logits": logits}


class SoftPrompt(Variant):
    def forward(self, input_ids, attention_mask, noise, labels=None):
        inputs = (F.pad(each, (2, 0), value=1) for each in (input_ids, attention_mask, noise))
        if labels is not None:
            labels = F.pad(labels[:, 1:], (3, 0), value=-100)
        return super().forward(*inputs, labels)


def _hooked_head():
    model = Variant()
    model.lm_head.register_forward_hook(lambda module, args, output: output / 2)
    return model


def _wrapped_head():
    model = Variant()
    model.lm_head = nn.Sequential(nn.Tanh(), model.lm_head)
    return model


def _needs(what):
    return f"needs them for {what}"


VARIANTS = {
    "plain": (Variant, None),
    "upcast": (lambda: Variant(after=lambda x: x.float().contiguous()), None),
    "soft cap too wide to see": (
        lambda: Variant(after=lambda x: 1e4 * torch.tanh(x / 1e4)),
        _needs("div"),
    ),
    "clamp that never bites": (lambda: Variant(after=lambda x: x.clamp(max=90)), _needs("clamp")),
    "scale": (lambda: Variant(after=lambda x: x * 0.25), _needs("mul")),
    "scale in place": (lambda: Variant(after=lambda x: x.mul_(0.25)), _needs("mul_")),
    "words in another order": (lambda: Variant(after=lambda x: x.flip(-1)), _needs("flip")),
    "hook on the head": (_hooked_head, "has a hook"),
    "head of two layers": (_wrapped_head, "not a plain nn.Linear"),
    "z-loss": (
        lambda: Variant(extra=lambda m, logits, h: 1e-4 * logits.logsumexp(-1).square().mean()),
        _needs("logsumexp"),
    ),
    "tiny penalty on activations": (
        lambda: Variant(extra=lambda m, logits, hidden: 1e-9 * hidden.square().mean()),
        None,
    ),
    "term that is zero today": (lambda: Variant(extra=lambda m, logits, h: m.drift), None),
    "added positions": (SoftPrompt, None),
    "label smoothing": (lambda: Variant(label_smoothing=0.1), _needs("cross_entropy")),
}


def own_loss(model, batch):
    return model(**batch)["loss"]


def tuned_error_and_warnings(model, batch):
    def two_windows(model):
        for _ in range(2):
            model.zero_grad()
            fused(model, split_by_tokens(batch, 10), causal_lm(chunked_head=True))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        error = error_of(two_windows, model, batch, own_loss)
    return error, [str(each.message) for each in caught if "causal_lm" in str(each.message)]


@pytest.mark.parametrize(("build", "reason"), VARIANTS.values(), ids=VARIANTS)
def test_is_exact_and_warns_once_if_it_falls_back(build, reason, device):
    error, said = tuned_error_and_warnings(build().to(device), make_batch(RAGGED, device=device))
    assert error < 1e-12
    assert len(said) == (reason is not None)
    assert all(reason in message for message in said)


def test_a_loss_added_only_in_training_is_found_after_evaluation():
    model, batch = (
        Variant(extra=lambda m, logits, h: m.drift if m.training else 0),
        make_batch(RAGGED),
    )
    fused(model.eval(), [batch], causal_lm(chunked_head=True))
    fused(model.train(), [batch], causal_lm(chunked_head=True))
    assert model.drift.grad == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:causal_lm")
@pytest.mark.parametrize("change", [{"after": torch.tanh}, {"label_smoothing": 0.2}])
def test_a_model_that_changes_later_stays_exact(change):
    model, batch = Variant().double(), make_batch(RAGGED)
    fused(model, [batch], causal_lm(chunked_head=True))
    vars(model).update(change)
    gradients = []
    for step in (
        lambda: own_loss(model, batch).backward(),
        lambda: fused(model, split(batch, 2), causal_lm(chunked_head=True)),
    ):
        model.zero_grad()
        step()
        gradients.append(model.lm_head.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-15)
    assert "forward" not in vars(model.lm_head)
    assert not model._forward_hooks
    assert not model.lm_head._forward_hooks
    assert not model.lm_head._forward_pre_hooks


def test_examining_a_model_leaves_no_trace():
    class Stateful(Variant):
        def hidden(self, *inputs):
            self.calls.add_(1)
            return F.dropout(super().hidden(*inputs), 0.5)

    model, batch = Stateful(), make_batch(RAGGED)
    model.register_buffer("calls", torch.zeros(()))
    losses = []
    for _ in range(2):  # only the first call examines it
        torch.manual_seed(1)
        losses.append(causal_lm(chunked_head=True).loss(model, batch))
    assert losses[0] == losses[1]
    assert model.calls == 2
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("strategy", [fused, token_normalized])
def test_many_chunks_add_up(monkeypatch, strategy, device):
    monkeypatch.setattr(chunked_head, "_CHUNK_ON_CPU", 3)
    monkeypatch.setattr(chunked_head, "_CHUNK_ON_GPU", 3)
    monkeypatch.setattr(chunked_head, "_TILE_ON_CPU", 5)
    model, batch = ToyLM(Architecture(tied=True)).to(device), make_batch(RAGGED, device=device)
    assert error_of(lambda m: strategy(m, split(batch, 4), causal_lm(True)), model, batch) < 1e-12


@pytest.mark.parametrize("build", [ToyLM, Variant])
def test_the_logits_of_all_positions_are_never_made(build):
    model, batch = build(), make_batch(RAGGED)

    def made(objective):
        fused(model, [batch], objective)
        with NewTensors(batch["labels"].numel() * len(model.lm_head.weight)) as watcher:
            fused(model, [batch], objective)
        return watcher.count

    assert made(causal_lm(chunked_head=True)) == 0 < made(causal_lm())


@pytest.mark.parametrize("chunked", [False, True])
def test_evaluates_under_no_grad(chunked):
    model, batch = Variant(), make_batch(RAGGED)
    objective = causal_lm(chunked)
    with torch.no_grad():
        mean = objective.loss(model, batch) / objective.count(batch)
    torch.testing.assert_close(mean, own_loss(model, batch))


def test_the_first_label_is_not_counted():
    assert causal_lm().count(make_batch(["ttt", "t.t"])) == 3


def test_a_batch_without_labels_is_named():
    with pytest.raises(ValueError, match="`labels` tensor"):
        token_normalized(ToyLM(), [inputs_of(make_batch(RAGGED))], causal_lm())


def test_a_compiled_model_is_exact():
    batch = make_batch(RAGGED)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "causal_lm")
        error = error_of(
            lambda model: fused(model, split(batch, 7), causal_lm(chunked_head=True)),
            ToyLM(Architecture(blocks=())),
            batch,
            wrap=lambda model: torch.compile(model, backend="eager"),
        )
    assert error < 1e-12


@pytest.mark.parametrize("words", [13, 50_257])
def test_a_kernel_that_reads_past_an_odd_row_of_slopes_meets_no_infinity(words):
    """AMX multiplies bf16 in pairs. The buffer shows the danger on other processors too."""
    hidden, weight = torch.randn(20, 16, requires_grad=True), torch.randn(words, 16) / 4
    targets = torch.randint(words, (20,))
    with using_pool():
        loss = chunked_head.chunked_cross_entropy(hidden, weight, None, targets, torch.bfloat16)
        (buffer,) = current_pool()._free
    assert not buffer[:20, words:].any()
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    ours, right = (torch.autograd.grad(each, hidden)[0] for each in (loss, plain))
    assert (ours - right).norm() < 0.02 * right.norm()
