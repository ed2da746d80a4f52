"""What the ranks have to agree on besides their counts, with any number of micro-batches each."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accum_impls import (
    Objective,
    Stream,
    causal_lm,
    fused,
    split,
    split_by_tokens,
    token_normalized,
    with_fp32_sums,
)
from accum_impls._core.parallel import compute_device, input_device
from accum_impls.verify._precision import gradient_of
from tests.impls.distributed.test_uneven import own_pieces, spread
from tests.impls.lm import test_own_losses, test_widths
from tests.support.hungry import SQUARES, Hungry, at_most, mean_square
from tests.support.judging import error_of
from tests.support.objectives import streamed

pytestmark = pytest.mark.timeout(300)

STRATEGIES = {"token_normalized": token_normalized, "streamed": streamed}


def same_on_all(*shape, device):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).double().to(device)


def on_rank_own_terms(device, name, many):
    """Rank 0 has the terms a and c, and rank 1 has b, c and `many` more."""

    def terms(rows):
        return ("b", "c", *map(str, range(many))) if rows[0, 0] > 0 else ("a", "c")

    def sums(model, rows):
        total = model(rows).square().sum()
        return {term: total * (1 + "abc".find(term) % 4) for term in terms(rows)}

    def reference(model, batch):
        found = [sums(model, row) for row in batch.split(1)]
        names = {term for each in found for term in each}
        return sum(torch.stack([e[term] for e in found if term in e]).mean() for term in names)

    torch.manual_seed(0)
    batch = same_on_all(5, 3, device=device).abs()
    batch[:2] *= -1
    objective = Objective(sums, lambda rows: dict.fromkeys(terms(rows), len(rows)))
    step = lambda model: STRATEGIES[name](model, own_pieces(batch, 2), objective)  # noqa: E731
    return error_of(step, Hungry().to(device), batch, reference, DistributedDataParallel)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("many", [0, 12])
def test_terms_are_summed_by_name(two_ranks, device, name, many):
    assert max(two_ranks.run(on_rank_own_terms, device, name, many)) < 1e-12


def on_rank_named_or_not():
    named = Objective(lambda m, b: {"a": SQUARES.loss(m, b)}, lambda b: {"a": len(b)})
    model, objective = Hungry(), named if dist.get_rank() else SQUARES
    with pytest.raises(ValueError, match="Return a dict for all"):
        token_normalized(model, [torch.ones(1, 3)], objective, group=dist.group.WORLD)
    return True


def test_a_lone_value_beside_named_terms_is_refused(two_ranks, device):
    if device != "cpu":
        pytest.skip("on a GPU only the ranks with named terms raise")
    assert two_ranks.run(on_rank_named_or_not) == [True, True]


def on_rank_own_loss(device, layout, loss, name, first_rows):
    torch.manual_seed(0)
    model = test_own_losses.WithLoss(test_own_losses.EXACT[loss]).to(device)
    del model.log_scale
    batch = {key: each.to(device) for key, each in test_own_losses.padded_batch().items()}
    strategy, objective = (
        (streamed, causal_lm()) if name == "streamed" else (fused, causal_lm(True))
    )

    def two_windows(model):
        for _ in range(2):
            model.zero_grad()
            strategy(model, own_pieces(batch, first_rows), objective)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return error_of(two_windows, model, batch, test_own_losses.own_loss, spread(layout, device))


@pytest.mark.parametrize("layout", ["ddp", "find_unused", "fsdp2"])
@pytest.mark.parametrize("loss", ["no shift", "focal", "kernel without a shift"])
@pytest.mark.parametrize(("name", "first_rows"), [("tuned", 0), ("tuned", 4), ("streamed", 1)])
def test_a_models_own_count_is_that_of_all_ranks(two_ranks, device, layout, loss, name, first_rows):
    assert max(two_ranks.run(on_rank_own_loss, device, layout, loss, name, first_rows)) < 1e-12


def on_rank_rope(device):
    torch.manual_seed(0)
    model, batch = test_widths.with_rope("longrope").to(device), test_widths.text()
    batch = {name: each.to(device) for name, each in batch.items()}
    rows = test_widths.each_at_its_own_width(batch)
    steps = (
        lambda m: streamed(m, rows[1:] if dist.get_rank() else rows[:1], causal_lm()),
        lambda m: streamed(m, rows if dist.get_rank() else [], causal_lm()),
        lambda m: fused(
            m, split_by_tokens(batch, 9, rank=dist.get_rank(), ranks=2), causal_lm(True)
        ),
    )
    own_loss = test_own_losses.own_loss
    return max(error_of(each, model, batch, own_loss, DistributedDataParallel) for each in steps)


def test_a_rope_follows_the_longest_row_of_any_rank(two_ranks, device):
    assert max(two_ranks.run(on_rank_rope, device)) < 1e-12


def on_rank_in_bf16(device, layout, k, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4)).to(device, torch.bfloat16)
    batch = (torch.randn(2 * k, 8) + 1).to(device, torch.bfloat16)
    mean_square(model.double(), batch.double()).backward()
    right = model[0].weight.grad.clone()
    model.to(torch.float32 if layout == "mixed" else torch.bfloat16).zero_grad()
    if layout == "mixed":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.device_mesh.init_device_mesh(device, (2,))
        wrapped = fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    else:
        wrapped = spread(layout, device)(model)
    strategy = with_fp32_sums(token_normalized) if k < 16 else token_normalized
    strategy(wrapped, own_pieces(batch, 2 * k - 9 if k > 16 else k), SQUARES, **options)
    return ((gradient_of(model)["0.weight"] - right).norm() / right.norm()).item()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "mixed"])
@pytest.mark.parametrize("options", [{}, {"sync_each": True}], ids=str)
@pytest.mark.parametrize("k", [8, 150])
def test_16_bit_gradients_are_summed_in_fp32(two_ranks, device, layout, options, k):
    assert max(two_ranks.run(on_rank_in_bf16, device, layout, k, options)) < 2**-8


def on_rank_stream_with_a_head(device):
    torch.manual_seed(0)
    model, head = (nn.Linear(3, 3).to(device).double() for _ in range(2))
    batch = same_on_all(7, 3, device=device)
    head(model(batch)).square().sum().div(7).backward()
    right = head.weight.grad
    head.zero_grad()
    wrapped = DistributedDataParallel(head)
    pieces = split(batch[:6], 3) if dist.get_rank() else [batch[6:], batch[:0]]
    objective = Objective(lambda m, rows: wrapped(m(rows)).square().sum(), len)
    streamed(DistributedDataParallel(model), pieces, objective)
    return ((head.weight.grad - right).norm() / right.norm()).item()


def test_a_stream_serves_a_head_in_a_ddp_of_its_own(two_ranks, device):
    assert max(two_ranks.run(on_rank_stream_with_a_head, device)) < 1e-12


def on_rank_first_forward_raises(device):
    def step(model):
        model.module.allocate, stream = at_most(1, device), Stream(model, SQUARES)
        if dist.get_rank():
            with pytest.raises(RuntimeError):
                stream.add(batch)
        for piece in own_pieces(batch, 2):
            stream.add(piece)
        stream.finish()

    torch.manual_seed(0)
    batch = same_on_all(5, 3, device=device)
    return error_of(step, Hungry().to(device), batch, mean_square, DistributedDataParallel)


def test_one_ranks_first_micro_batch_may_raise(two_ranks, device):
    assert max(two_ranks.run(on_rank_first_forward_raises, device)) < 1e-12


def on_rank_synced_norm(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3)).to(device)
    pieces = [torch.ones(2, 3, device=device)] * (1 + dist.get_rank())
    with pytest.raises(ValueError, match="SyncBatchNorm") as refusal:
        token_normalized(model, pieces, SQUARES, group=dist.group.WORLD)
    return str(refusal.value)


def test_unequal_passes_under_sync_batch_norm_are_refused_and_do_not_hang(two_ranks, device):
    assert all("from 1 to 2" in each for each in two_ranks.run(on_rank_synced_norm, device))


def test_offloaded_shards_are_not_where_the_model_computes(monkeypatch):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    assert input_device(model) == compute_device(model) == torch.device("cpu")
    model[1].weight.device_mesh = SimpleNamespace(device_type="cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert input_device(model) == compute_device(model) == torch.device("cuda", 3)
