"""Drawn variants of a real Llama, and the tuned path's distance from their own loss."""

import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st

from accum_bench.run.worker.parallelize import parallelize
from accum_impls import causal_lm, fused, pack, split_by_tokens
from accum_impls.verify._cases.toy_model import make_batch
from accum_impls.verify._comparison import distance
from accum_impls.verify._model.float64 import float64_copy, widened
from accum_impls.verify._oracle import full_batch
from accum_impls.verify._policy import tolerance_used
from accum_impls.verify._precision import autocast, gradient_left_by
from tests.support.cases import any_row
from tests.support.packs import plainly_padded
from tests.support.pretrained import tiny_model


@dataclass(frozen=True)
class Llama:
    rows: list
    budget: int
    precision: str
    tied: bool
    biases: bool
    padding_idx: int | None
    lora: bool
    frozen: str | None
    checkpointing: bool
    left_padded: bool
    is_packed: bool


llamas = st.builds(
    Llama,
    rows=st.lists(any_row(), max_size=7).map(lambda rows: [*rows, "..ttttttt"]),
    budget=st.integers(1, 60),
    precision=st.sampled_from(["fp32", "bf16", "fp16"]),
    padding_idx=st.sampled_from([None, 0, 3]),
    frozen=st.sampled_from([None, "embed_tokens", "lm_head", "layers.0"]),
)


def build(case):
    torch.manual_seed(0)
    options = {"attention_bias": case.biases, "mlp_bias": case.biases, "vocab_size": 23}
    model = tiny_model(
        "llama", tie_word_embeddings=case.tied, pad_token_id=case.padding_idx, **options
    )
    if case.biases:
        model.lm_head.bias = torch.nn.Parameter(torch.randn(23))
    if case.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if case.lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
        model = peft.get_peft_model(model, config)
    for name, module in model.named_modules():
        if case.frozen and name.endswith(case.frozen):
            module.requires_grad_(False)
    return model.train()


def judge_tuned(case, device, parallel="none"):
    """The error in float64, the share of the tolerance used, and whether anything fell back."""
    model, device = build(case).to(device), torch.device(device)
    batch = make_batch(case.rows, 23, left_padded=case.left_padded)
    del batch["noise"]
    if case.is_packed:
        batch = plainly_padded(batch)
    on_device = {name: each.to(device) for name, each in batch.items()}
    place = {} if parallel == "none" else {"rank": dist.get_rank(), "ranks": dist.get_world_size()}
    pieces = (pack if case.is_packed else split_by_tokens)(batch, case.budget, **place)

    def own_loss(model):
        return model(**on_device)["loss"]

    def tuned(wrapped, precision, scaler):
        with autocast(precision, device):
            fused(wrapped, pieces, causal_lm(chunked_head=True), scaler=scaler)

    def error(model, precision):
        step = partial(tuned, parallelize(model, parallel, 1), precision)
        return distance(gradient_left_by(step, model, precision), oracle)

    twin = float64_copy(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with widened():
            oracle = full_batch(twin, own_loss, "fp64").gradient
            logic = error(twin, "fp64").relative
        baseline = distance(full_batch(model, own_loss, case.precision).gradient, oracle)
        used = tolerance_used(error(model, case.precision), baseline, case.precision)
    return logic, used, any("causal_lm" in str(each.message) for each in caught)
