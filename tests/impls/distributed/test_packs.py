"""Ranks whose packs, passes and trials differ."""

import pytest
import torch
import torch.distributed as dist

from accum_bench.run.worker.parallelize import parallelize
from accum_impls import causal_lm, fused, pack, split_by_tokens
from tests.impls.lm.test_causal_lm import own_loss
from tests.support.judging import error_of
from tests.support.packs import padded
from tests.support.pretrained import tiny_model

pytestmark = pytest.mark.timeout(300)
ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
SETTINGS = {
    "mistral": {"max_position_embeddings": 12, "rope_parameters": ROPE},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def error_on_a_rank(name, parallel, second_rank, device):
    batch, rank = padded(), dist.get_rank()
    own = {key: each[:5] if rank == 0 else each[5:] for key, each in batch.items()}
    pieces = {
        "packs": pack(batch, 24, rank=rank, ranks=2),
        "padding": (split_by_tokens if rank else pack)(own, 24),
        "nothing": [] if rank else pack(batch, 24),
    }[second_rank]

    def two_windows(model):
        for _ in range(2):
            model.zero_grad()
            fused(model, pieces, causal_lm(chunked_head=True))

    torch.manual_seed(0)
    model = tiny_model(name, **SETTINGS.get(name, {})).to(device)
    on_device = {key: each.to(device) for key, each in batch.items()}
    return error_of(two_windows, model, on_device, own_loss, lambda m: parallelize(m, parallel, 1))


@pytest.mark.parametrize("second_rank", ["packs", "padding", "nothing"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["mistral", "lfm2", "doge"])  # the last raises in the trial
def test_packs_are_exact(two_ranks, device, name, parallel, second_rank):
    pytest.importorskip("transformers")
    assert max(two_ranks.run(error_on_a_rank, name, parallel, second_rank, device)) < 1e-12
