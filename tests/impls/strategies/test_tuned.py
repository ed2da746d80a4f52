"""The tuned path's levers change nothing but the time."""

import pytest
import torch
from hypothesis import given, settings

from accum_impls import Objective, causal_lm, fused, split, split_by_tokens
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from tests.impls.lm.test_causal_lm import own_loss, tuned_error_and_warnings
from tests.impls.lm.test_transformers_models import text_batch
from tests.support.judging import error_of
from tests.support.llamas import judge_tuned, llamas
from tests.support.pretrained import tiny_model
from tests.support.toy import RAGGED

TUNED = causal_lm(chunked_head=True)


@settings(max_examples=settings().max_examples // 2)
@given(case=llamas)
def test_any_llama_is_exact(device, case):
    logic, used, fell_back = judge_tuned(case, device)
    assert (logic < 1e-12, used <= 1, fell_back) == (True, True, False)


def gets_a_mask(model, batch):
    fused(model, [batch], TUNED)
    calls, forward = [], model.forward
    model.forward = lambda **inputs: calls.append(inputs) or forward(**inputs)
    fused(model, [batch], TUNED)
    del model.forward
    return "attention_mask" in calls[-1]


def with_a_hole():
    batch = text_batch()
    batch["attention_mask"][:, 1] = 0
    return batch


def with_labels_on_padding():
    batch = text_batch()
    return batch | {"labels": batch["input_ids"]}


def with_positions():
    batch = text_batch()
    return batch | {"position_ids": batch["attention_mask"].cumsum(1) % 3}


@pytest.mark.parametrize(
    ("model_type", "settings", "make", "is_kept"),
    [
        ("llama", {}, text_batch, False),
        ("gpt2", {}, text_batch, False),
        ("mistral", {"sliding_window": 3}, text_batch, False),
        ("llama", {}, lambda: text_batch(left_padded=True), True),
        ("llama", {}, with_a_hole, True),
        ("llama", {}, with_labels_on_padding, True),
        ("llama", {}, with_positions, True),
        ("llama", {"is_causal": False}, text_batch, True),
        ("bert", {}, text_batch, True),
    ],
)
def test_the_mask_goes_only_where_it_hides_nothing(model_type, settings, make, is_kept):
    model, batch = tiny_model(model_type, **settings), make()
    assert gets_a_mask(model, batch) == is_kept
    assert error_of(lambda m: fused(m, split(batch, 3), TUNED), model, batch, own_loss) < 1e-12


def test_the_mask_comes_back_when_the_config_changes_or_a_hook_could_see_it():
    model, batch = tiny_model("llama"), text_batch()
    assert not gets_a_mask(model, batch)
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert gets_a_mask(model, batch)
    assert not gets_a_mask(model, batch)
    model.config.is_causal = False
    assert gets_a_mask(model, batch)


def _gradient(model, step):
    model.zero_grad()
    step()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


HOOKS = {
    "on the head's input": lambda m, seen: m.lm_head.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape[0])
    ),
    "on the head's output": lambda m, seen: m.lm_head.register_forward_hook(
        lambda _, args, output: seen.append(output.argmax(-1).shape[0])
    ),
    "on the model's output": lambda m, seen: m.register_forward_hook(
        lambda _, args, output: seen.append(int(output.logits.isfinite().all(-1).all(-1).sum()))
    ),
    "on the head's gradient": lambda m, seen: m.lm_head.register_full_backward_hook(
        lambda _, given, grads: seen.append(len(grads[0])) or (given[0] / 2,)
    ),
    "on every module": lambda m, seen: torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, out: seen.append(len(out)) or out / 2 if module is m.lm_head else None
    ),
}


@pytest.mark.filterwarnings("ignore:causal_lm")
@pytest.mark.parametrize("attach", HOOKS.values(), ids=HOOKS)
def test_a_hook_sees_and_changes_what_it_would_in_the_full_batch(attach):
    model, batch, seen = tiny_model("llama"), text_batch(), []
    fused(model, [batch], TUNED)
    with attach(model, seen):
        right = _gradient(model, lambda: own_loss(model, batch).backward())
        got = _gradient(model, lambda: fused(model, split(batch, 2), TUNED))
    assert (got - right).norm() < 1e-5 * right.norm()
    assert sum(seen[-4:]) == seen[0] == len(batch["labels"])


def test_logits_that_the_model_keeps_are_those_of_its_pass():
    model, batch, kept = tiny_model("llama"), text_batch(), []
    right = model(**batch).logits
    model.register_forward_hook(lambda _, args, output: kept.append(output.logits))
    with pytest.warns(UserWarning, match="outlives the pass"):
        fused(model, [batch], TUNED)
    model.lm_head.weight.data.zero_()
    torch.testing.assert_close(kept[-1] + 0, right)


def test_a_gradient_penalty_goes_through_the_chunked_head():
    def penalty(objective):
        loss = objective.loss(model, batch)
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in slopes).backward()

    model = tiny_model("llama", tie_word_embeddings=True, attn_implementation="eager")
    batch = text_batch()
    right, got = (_gradient(model, lambda o=o: penalty(o)) for o in (causal_lm(), TUNED))
    assert (got - right).norm() < 1e-5 * right.norm()


def test_a_trial_keeps_the_autocast_that_flash_attention_needs():
    def only_16_bits(module, query, key, value, mask, **options):
        if not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        return interface["sdpa"](module, query, key, value, None, **options)

    transformers = pytest.importorskip("transformers")
    interface = transformers.AttentionInterface()
    transformers.AttentionInterface.register("only_16_bits", only_16_bits)
    model, batch = tiny_model("llama", attn_implementation="only_16_bits"), text_batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert not gets_a_mask(model, batch)
        right = _gradient(model, lambda: own_loss(model, batch).backward())
        got = _gradient(model, lambda: fused(model, split_by_tokens(batch, 20), TUNED))
    assert (got - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("objective", [causal_lm(), TUNED])
def test_with_its_batch_on_the_cpu_it_reads_nothing_from_the_models_device(objective):
    """Reading a value on the meta device raises, as it would wait on a GPU."""
    model = MeanOfNextTokens().to("meta")
    result = fused(model, split_by_tokens(make_batch(RAGGED), 20), objective)
    assert result.loss.is_meta
    assert all(each.grad.is_meta for each in model.parameters())


class MeanOfNextTokens(ToyLM):
    def forward(self, labels, **inputs):
        from transformers.loss.loss_utils import ForCausalLMLoss

        logits = super().forward(**inputs)["logits"]
        return {"loss": ForCausalLMLoss(logits, labels, logits.shape[-1]), "logits": logits}


def test_two_heads_in_one_loss_do_not_share_a_buffer():
    def twice(model, batch):
        return 3 * TUNED.loss(model, batch) - 2 * TUNED.loss(model, split(batch, 1)[0])

    def reference(model, batch):
        firsts = {name: each[::2] for name, each in batch.items()}
        share = TUNED.count(firsts) / TUNED.count(batch).double()
        return 3 * own_loss(model, batch) - 2 * share * own_loss(model, firsts)

    batch, objective = text_batch(), Objective(twice, TUNED.count)
    step = lambda model: fused(model, split(batch, 2), objective)  # noqa: E731
    assert error_of(step, tiny_model("llama"), batch, reference) < 1e-12


def test_after_an_exception_the_model_is_as_it_was():
    def state():
        return [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in parts]

    model, batch = tiny_model("llama"), text_batch()
    fused(model, [batch], TUNED)
    parts = list(model.modules())
    before, broken = state(), batch | {"input_ids": batch["input_ids"] + 999}
    with pytest.raises(IndexError):
        fused(model, [*split_by_tokens(batch, 20), broken], TUNED)
    assert state() == before
    model.zero_grad()
    assert tuned_error_and_warnings(model, batch)[0] < 1e-12


def test_logits_far_apart_give_a_finite_loss():
    model, batch = tiny_model("llama"), text_batch()
    model.lm_head.weight.data *= 1e4
    torch.testing.assert_close(fused(model, [batch], TUNED).loss, own_loss(model, batch))
