"""The tuned path's levers change nothing but the time."""

import pytest
import torch
from hypothesis import given, settings

from accum_impls import Objective, causal_lm, fused, split, split_by_tokens
from tests.impls.test_causal_lm import own_loss, tuned_error_and_warnings
from tests.impls.test_transformers_models import text_batch
from tests.support.judging import error_of
from tests.support.llamas import judge_tuned, llamas
from tests.support.pretrained import tiny_model

TUNED = causal_lm(chunked_head=True)


@settings(max_examples=settings().max_examples // 2)
@given(case=llamas)
def test_any_llama_is_exact(device, case):
    logic, used, fell_back = judge_tuned(case, device)
    assert (logic < 1e-12, used <= 1, fell_back) == (True, True, False)


def gets_a_mask(model, batch):
    fused(model, [batch], TUNED)
    calls = []
    with model.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
        fused(model, [batch], TUNED)
    return "attention_mask" in calls[0]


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
