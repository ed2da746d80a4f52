"""A pack gives the padded batch's gradient on every model, packed or not."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accum_bench.data.collate import collate
from accum_impls import (
    Objective,
    causal_lm,
    fused,
    loss_scaled,
    pack,
    token_normalized,
    verify,
    with_oom_backoff,
)
from tests.impls.lm.test_causal_lm import own_loss
from tests.impls.lm.test_widths import ROPES, with_rope
from tests.support.judging import error_of
from tests.support.objectives import streamed
from tests.support.packs import LENGTHS, padded, rows_of
from tests.support.pretrained import tiny_model

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:causal_lm")
TUNED = causal_lm(chunked_head=True)
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
MODELS = {
    "llama": ({}, True),
    "gpt2": ({}, True),
    "opt": ({"ffn_dim": 24, "word_embed_proj_dim": 16}, True),
    "gemma3_text": (WINDOWED, True),
    "mixtral": ({"num_local_experts": 4}, True),
    "roberta": ({"is_decoder": True}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "llama4_text": ({"intermediate_size_mlp": 16, "num_hidden_layers": 4}, False),
    "bart": (BART, False),
    "bloom": ({}, False),
    "mamba": ({}, False),
}


def outcome(model, batch, pieces=None, strategy=fused, objective=TUNED):
    """The error in float64, and the shapes that reached the model in a second window."""
    shapes, pieces = [], pieces or pack(batch, 32)

    def two_windows(twin):
        strategy(twin, pieces, objective)
        twin.zero_grad()
        note = lambda _, args: shapes.append(tuple(args[0].shape))  # noqa: E731
        with twin.get_input_embeddings().register_forward_pre_hook(note):
            strategy(twin, pieces, objective)

    return error_of(two_windows, model, batch, own_loss), shapes


def ran_packed(shapes):
    return {rows for rows, _ in shapes} == {1} and len(shapes) == 3


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture(name, side):
    settings, packs = MODELS[name]
    model = tiny_model(name, **settings)
    model.config.use_cache = name == "llama"
    error, shapes = outcome(model, padded(side=side))
    assert (error < 1e-12, ran_packed(shapes)) == (True, packs)
    assert max(rows * width for rows, width in shapes) <= 32


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ROPES)
def test_a_rope_that_follows_the_length(name, side):
    error, shapes = outcome(with_rope(name), padded(side=side))
    assert (error < 1e-12, ran_packed(shapes)) == (True, True)


@pytest.mark.parametrize("name", ["gpt2", "roberta"])
def test_positions_that_the_batch_gives(name):
    batch = padded(side="left")
    batch["position_ids"] = batch["attention_mask"].cumsum(1) * 2
    assert outcome(tiny_model(name, **MODELS[name][0]), batch)[0] < 1e-12


class Leak(nn.Module):
    def __init__(self, inner, weight):
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.tensor(weight))

    def forward(self, hidden):
        return self.inner(hidden) + self.weight * F.pad(hidden[:, :-1], (0, 0, 1, 0))


@pytest.mark.parametrize("weight", [0.0, 1e-9])
def test_a_leak_is_found_however_weak(weight):
    model = tiny_model("llama")
    model.model.norm = Leak(model.model.norm, weight)
    error, shapes = outcome(model, padded())
    assert (error < 1e-12, ran_packed(shapes)) == (True, False)


class Embedding(nn.Embedding):
    """Adds something that a few tokens in eval mode, at these weights, do not show."""

    def __init__(self, extra):
        super().__init__(300, 16)
        self.table, self.extra = nn.Parameter(torch.zeros(300, 16)), extra

    def forward(self, ids):
        return (hidden := super().forward(ids)) + self.extra(self, ids, hidden)


def shifted(tensor, by):
    return torch.cat([0 * tensor[:, :by], tensor[:, :-by]], 1)


HIDDEN_LEAKS = {
    "a capacity": lambda own, ids, hidden: hidden * ((ids >= 0).cumsum(1) > 18)[..., None],
    "a far token": lambda own, ids, hidden: shifted(hidden, 18),
    "a bigram": lambda own, ids, hidden: own.table[shifted(ids, 1)],
    "a table of places": lambda own, ids, hidden: own.table[: ids.shape[1]],
    "only in training": lambda own, ids, hidden: shifted(hidden, 1) if own.training else 0,
}


@pytest.mark.parametrize("extra", HIDDEN_LEAKS.values(), ids=HIDDEN_LEAKS)
def test_so_is_one_that_no_comparison_shows(extra):
    model = tiny_model("llama")
    model.set_input_embeddings(Embedding(extra))
    error, shapes = outcome(model.train(), padded())
    assert (error < 1e-12, ran_packed(shapes)) == (True, False)


def test_neftunes_noise_does_not_shrink_with_the_pack():
    neftune = pytest.importorskip("transformers.integrations.neftune")
    model = tiny_model("llama").train()
    neftune.activate_neftune(model, 5.0)
    with pytest.warns(UserWarning, match="scales by the length of the pack"):
        fused(model, pack(padded(), 99), TUNED)


def test_other_inputs_that_a_batch_may_have():
    model, batch = tiny_model("gpt2"), padded()
    assert outcome(model, batch | {"position_ids": 2 * torch.arange(20)[None]})[0] < 1e-12
    assert outcome(tiny_model("llama"), batch | {"is_causal": False})[0] < 1e-12


def test_a_leak_from_a_hook_that_comes_after_the_trial():
    def step(twin):
        twin.model.norm._forward_hooks.clear()
        fused(twin, pack(batch, 32), TUNED)
        twin.zero_grad()
        twin.model.norm.register_forward_hook(leak)
        fused(twin, pack(batch, 32), TUNED)

    def leak(module, args, hidden):
        return hidden + F.pad(hidden[:, :-1], (0, 0, 1, 0))

    model, batch = tiny_model("llama"), padded()
    model.model.norm.register_forward_hook(leak)
    assert error_of(step, model, batch, own_loss) < 1e-12


def by_row(logits, labels, **_):
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses.sum(1) / (labels[:, 1:] != -100).sum(1).clamp(min=1)).mean()


def by_place(logits, labels, **_):
    losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses * 0.9 ** torch.arange(losses.shape[1])).sum() / (labels[:, 1:] != -100).sum()


@pytest.mark.parametrize("loss", [by_row, by_place])
def test_a_loss_that_knows_rows_or_places_gets_them(loss):
    model = tiny_model("llama")
    model.loss_function = loss
    error, shapes = outcome(model, padded([17, 3, 9, 12, 6, 20, 5]))
    assert (error < 1e-12, ran_packed(shapes)) == (True, False)


def test_attention_that_reads_the_bounds_itself_as_flash_attention_does():
    def by_bounds(module, query, key, value, mask, cu_seq_lens_q=None, **options):
        lengths = query.shape[2] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        rows = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
        return torch.cat([sdpa(module, *row, None, **options)[0] for row in rows], 1), None

    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("by_bounds", by_bounds)
    error, shapes = outcome(tiny_model("llama", attn_implementation="by_bounds"), padded())
    assert (error < 1e-12, ran_packed(shapes)) == (True, True)


def flattened(rows, **options):
    features = [{"input_ids": row.ids, "labels": row.all_labels} for row in rows]
    return transformers.DataCollatorWithFlattening(**options)(features)


def with_a_mask(rows, numbered):
    batch = flattened(rows, return_seq_idx=True)
    numbers = batch.pop("seq_idx") + 1
    batch["attention_mask"] = numbers if numbered else torch.ones_like(numbers)
    batch.pop("position_ids" if numbered else "", None)
    return {
        name: F.pad(each, (0, 2), value=-100 * (name == "labels")) for name, each in batch.items()
    }


COLLATORS = {
    "positions": flattened,
    "bounds": lambda rows: flattened(rows, return_flash_attn_kwargs=True, return_seq_idx=True),
    "ones": lambda rows: with_a_mask(rows, numbered=False),
    "numbered": lambda rows: with_a_mask(rows, numbered=True),
    "labelled starts": lambda rows: flattened(rows, separator_id=7),
}


@pytest.mark.parametrize("name", ["llama", "roberta", "lfm2"])
@pytest.mark.parametrize("collator", COLLATORS)
def test_a_collators_packs(collator, name):
    rows, model = rows_of(), tiny_model(name, **MODELS[name][0])
    last = 7 if collator == "positions" else 6  # a lone row shows no restart
    pieces = [COLLATORS[collator](each) for each in (rows[:3], rows[3:last], rows[last:])]
    error, shapes = outcome(model, collate(rows), pieces, token_normalized, causal_lm())
    assert (error < 1e-12, ran_packed(shapes)) == (True, name == "llama")


def test_a_collators_pack_with_images_is_refused():
    batch = flattened(rows_of()) | {"pixel_values": torch.ones(3, 2)}
    with pytest.raises(ValueError, match="pixel_values does not have one entry a token"):
        fused(tiny_model("llama"), [batch], TUNED)


def wrapped(model, pieces, objective):
    return fused(model, pieces, Objective(lambda *args: objective.loss(*args), objective.count))


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize("strategy", [streamed, wrapped, with_oom_backoff(fused)])
def test_the_other_ways_to_call_a_strategy(strategy, name):
    assert outcome(tiny_model(name, **MODELS[name][0]), padded(), strategy=strategy)[0] < 1e-12


def test_rows_are_counted_inside_a_pack():
    batch = padded([6] * 7)
    assert outcome(tiny_model("llama"), batch, pack(batch, 20), loss_scaled)[0] < 1e-12
    (backoff := with_oom_backoff(fused)).rows = 2
    error, shapes = outcome(tiny_model("llama"), batch, pack(batch, 99), backoff)
    assert (error < 1e-12, shapes) == (True, [(1, 12)] * 3 + [(1, 6)])


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_check_takes_packs(name):
    count = (lambda batch: (batch["labels"] != -100).sum()) if name == "bart" else None
    model, objective = tiny_model(name, **MODELS[name][0]), causal_lm(True, count=count)
    options = {"split": lambda batch: pack(batch, 32), "reference": own_loss}
    verify.check(fused, model, padded(), objective, **options).assert_passed()
    assert verify.check(loss_scaled, model, padded(), objective, **options).verdict == "fail"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_a_loop_of_ones_own(reentrant):
    def own_loop(twin):
        for piece in pack(batch, 32):
            (TUNED.loss(twin, piece) / TUNED.count(batch)).backward()

    model, batch = tiny_model("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).train(), padded()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "causal_lm")
        assert error_of(own_loop, model, batch, own_loss) < 1e-12


def test_the_trial_leaves_no_trace_and_warns_once():
    model = tiny_model("bloom").train()
    with pytest.warns(UserWarning, match="runs its rows unpacked") as said:  # noqa: PT031
        fused(model, pack(padded(), 32), TUNED)
        fused(model, pack(padded(), 32), TUNED)
    assert len(said) == 1
    model, pieces = tiny_model("llama").train(), pack(padded(LENGTHS), 32)
    state = torch.get_rng_state()
    fused(model, pieces, TUNED)
    assert torch.get_rng_state().equal(state)
    assert all(each.grad.isfinite().all() for each in model.parameters())
