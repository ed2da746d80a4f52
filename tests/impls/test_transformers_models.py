"""The tuned path on real architectures, against each model's own loss."""

import pytest
import torch

from accum_impls import causal_lm, fused, split_by_tokens, token_normalized
from accum_impls.verify.generated.toy import make_batch
from tests.impls.test_causal_lm import own_loss, tuned_error_and_warnings
from tests.support.judging import error_of
from tests.support.pretrained import tiny_model
from tests.support.toy import RAGGED


def text_batch(**options):
    return {name: each for name, each in make_batch(RAGGED, **options).items() if name != "noise"}


@pytest.mark.parametrize(
    ("model_type", "falls_back"),
    [
        ("llama", False),
        ("gpt2", False),
        ("phi", False),
        ("mixtral", False),
        ("gemma2", True),
        ("cohere", True),
        ("granite", True),
    ],
)
def test_is_exact(model_type, falls_back, device):
    model = tiny_model(model_type).to(device)
    error, said = tuned_error_and_warnings(model, text_batch(device=device))
    assert error < 1e-12
    assert len(said) == falls_back


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_left_padding_keeps_its_positions(model_type):
    batch = text_batch(left_padded=True)
    batch["labels"][-1, -5] = -100  # a row's first token, which only padding could predict
    error, _ = tuned_error_and_warnings(tiny_model(model_type), batch)
    assert error < 1e-12


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    """In fp32 against the plain path, since recomputation runs outside the float64 copy's care."""
    model, batch = tiny_model("llama").train(), text_batch()
    own_loss(model, batch).backward()
    expected = [each.grad for each in model.parameters()]
    model.zero_grad()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    fused(model, split_by_tokens(batch, 10), causal_lm(chunked_head=True))
    torch.testing.assert_close([each.grad for each in model.parameters()], expected)


@pytest.mark.parametrize("chunked_head", [False, True])
def test_a_routers_balance_loss_is_kept_and_announced(chunked_head):
    model, batch = tiny_model("mixtral", output_router_logits=True), text_batch()
    with pytest.warns(UserWarning, match="loss of its own") as caught:
        error = error_of(
            lambda m: token_normalized(m, [batch], causal_lm(chunked_head)), model, batch, own_loss
        )
    assert error < 1e-12
    assert len(caught) == 1
