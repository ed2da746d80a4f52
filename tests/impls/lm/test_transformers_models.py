"""The tuned path on real architectures, against each model's own loss."""

import pytest
import torch

from accum_impls import causal_lm, fused, split, split_by_tokens, token_normalized
from accum_impls.verify._cases.toy_model import make_batch
from tests.impls.lm.test_causal_lm import own_loss, tuned_error_and_warnings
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


def errors_of(model, batch, reference=own_loss):
    """Of the plain and the tuned path."""
    steps = (
        lambda m: token_normalized(m, split(batch, 2), causal_lm()),
        lambda m: fused(m, split_by_tokens(batch, 12), causal_lm(chunked_head=True)),
    )
    return max(error_of(step, model, batch, reference) for step in steps)


@pytest.mark.parametrize("chunked_head", [False, True])
def test_a_routers_balance_loss_is_refused_unless_it_is_accepted_or_whole(chunked_head):
    model, batch = tiny_model("mixtral", output_router_logits=True), text_batch()
    ways = r"balance loss.*grad_cached.*per_micro_batch_statistics=True"
    with pytest.raises(ValueError, match=ways):
        token_normalized(model, split(batch, 2), causal_lm(chunked_head))
    assert all(each.grad is None for each in model.parameters())
    whole = lambda m: token_normalized(m, [batch], causal_lm(chunked_head))  # noqa: E731
    assert error_of(whole, model, batch, own_loss) < 1e-12

    def weighted_means(model, batch):
        pieces = [each for each in split(batch, 2) if count(each)]
        return sum(own_loss(model, each) * count(each) for each in pieces) / count(batch)

    count, accepting = causal_lm().count, causal_lm(chunked_head, per_micro_batch_statistics=True)
    step = lambda m: token_normalized(m, split(batch, 2), accepting)  # noqa: E731
    assert error_of(step, model, batch, weighted_means) < 1e-12


def test_a_balance_loss_counts_from_the_step_at_which_it_is_turned_on():
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.0)
    assert errors_of(model, text_batch()) < 1e-12
    fused(model, split(text_batch(), 2), causal_lm(True))
    model.router_aux_loss_coef = 1e-9
    with pytest.raises(ValueError, match="balance loss"):
        fused(model, split(text_batch(), 2), causal_lm(True))


def test_a_decoder_that_does_not_shift_is_exact():
    model = tiny_model("bart", d_model=16, decoder_layers=1, decoder_attention_heads=2)
    assert errors_of(model, text_batch()) < 1e-12


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_are_exact(method):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert errors_of(peft.get_peft_model(tiny_model("llama"), config), text_batch()) < 1e-12


def test_adaloras_penalty_on_the_weights_is_exact():
    peft = pytest.importorskip("peft")
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=9, init_lora_weights=False)
    assert errors_of(peft.get_peft_model(tiny_model("llama"), config).eval(), text_batch()) < 1e-12


@pytest.mark.parametrize("model_type", ["llama", "bart"], ids=["used", "ignored"])
def test_shift_labels_count_if_the_model_uses_them(model_type):
    batch = text_batch()
    batch["shift_labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    batch["shift_labels"][:, :2] = -100
    small = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
    assert errors_of(tiny_model(model_type, **small), batch) < 1e-12


def test_num_items_in_batch_has_to_be_the_count():
    model, batch = tiny_model("llama"), text_batch()
    count = causal_lm().count(batch)
    assert errors_of(model, batch | {"num_items_in_batch": count}) < 1e-12
    with pytest.raises(ValueError, match=f"num_items_in_batch is 99, but .* has {count} targets"):
        errors_of(model, batch | {"num_items_in_batch": 99})


def test_a_z_loss_over_padding_is_refused():
    settings = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
    model = tiny_model("bamba", z_loss_coefficient=1e-6, attn_layer_indices=[1], **settings)
    with pytest.raises(ValueError, match="not all means over the same targets"):
        token_normalized(model, split(text_batch(), 2), causal_lm())
