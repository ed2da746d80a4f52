"""Models whose result depends on how wide the batch is."""

import copy

import pytest
import torch
import torch.nn.functional as F

from accum_impls import (
    Objective,
    WholeBatchObjective,
    causal_lm,
    fused,
    grad_cached,
    split,
    split_by_tokens,
    token_normalized,
)
from accum_impls.verify._cases.losses import mean_cross_entropy
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import streamed
from tests.support.pretrained import tiny_model

ROWS = ["t" * 20, "tttt", "..ttttt", "ttt", "t" * 9]
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
ROPES = {
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 12, **FACTORS},
    "dynamic": {"rope_type": "dynamic"},
}


def with_rope(name):
    rope = ROPES[name] | {"rope_theta": 100.0, "factor": 4.0}
    return tiny_model(
        "llama", max_position_embeddings=12, rope_parameters=rope, initializer_range=0.5
    )


def text(rows=ROWS, extra=0):
    batch = make_batch([*rows, "t" * (max(map(len, rows)) + extra)])
    return {name: each[:-1] for name, each in batch.items() if name != "noise"}


def each_at_its_own_width(batch):
    widths = batch["attention_mask"].sum(1)
    return [{n: v[[row], :width] for n, v in batch.items()} for row, width in enumerate(widths)]


def by_hand(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)


BY_HAND = Objective(lambda m, b: by_hand(m, b).sum(), causal_lm().count)
WHOLE = WholeBatchObjective(
    lambda m, b: (by_hand(m, b), (b["labels"][:, 1:] != -100).sum(1)),
    lambda encoded: encoded[0].sum() / encoded[1].sum(),
)
STEPS = {
    "tuned": lambda m, b: fused(m, split_by_tokens(b, 10), causal_lm(chunked_head=True)),
    "own objective": lambda m, b: token_normalized(m, split_by_tokens(b, 10), BY_HAND),
    "a loader's widths": lambda m, b: token_normalized(m, each_at_its_own_width(b), causal_lm()),
    "stream": lambda m, b: streamed(m, each_at_its_own_width(b)[::-1], causal_lm()),
    "grad_cached": lambda m, b: grad_cached(m, split_by_tokens(b, 10), WHOLE),
}


def error_against_the_full_batch(model, batch, step):
    twin = copy.deepcopy(model)  # a dynamic embedding remembers the lengths that it has seen
    twin(**batch).loss.backward()
    step(model, batch)
    right, got = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (twin, model))
    return (got - right).norm() / right.norm()


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("rope", ROPES)
def test_a_rope_gets_the_full_batchs_frequencies(rope, step):
    assert error_against_the_full_batch(with_rope(rope), text(), step) < 1e-5


@pytest.mark.parametrize("rope", ROPES)
def test_also_where_only_padding_passes_its_threshold(rope):
    batch = text(ROWS[1:], extra=10)
    assert error_against_the_full_batch(with_rope(rope), batch, STEPS["tuned"]) < 1e-5


@pytest.mark.parametrize("rope", ROPES)
def test_also_where_the_batch_has_its_own_positions(rope):
    batch = text()
    batch["position_ids"] = batch["attention_mask"].cumsum(1) - 1
    step = lambda m, b: token_normalized(m, split(b, 1), causal_lm())  # noqa: E731
    assert error_against_the_full_batch(with_rope(rope), batch, step) < 1e-5


class ScalesByWidth(ToyLM):
    def hidden(self, input_ids, *others):
        return super().hidden(input_ids, *others) * input_ids.shape[1] ** 0.1


@pytest.mark.parametrize("chunked_head", [False, True])
def test_any_other_such_model_gets_its_padding_back_or_is_refused(chunked_head):
    batch, objective = make_batch(ROWS), causal_lm(chunked_head)
    batch["input_ids"] *= batch["attention_mask"]
    step = lambda m: fused(m, split_by_tokens(batch, 20), objective)  # noqa: E731
    with pytest.warns(UserWarning, match="gets its padding back"):
        assert error_of(step, ScalesByWidth(), batch, mean_cross_entropy) < 1e-12
    with pytest.raises(ValueError, match=r"less padding.*split\(\)"):
        fused(ScalesByWidth(), each_at_its_own_width(batch), objective)
