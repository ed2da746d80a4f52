"""Ranks with other numbers of micro-batches, or none, under each way to spread a model."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accum_impls
from accum_bench.measure.collectives import CollectiveCounter
from accum_bench.measure.memory import peak_of
from accum_bench.run.worker import parallelize
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.transformer import Transformer
from accum_impls import causal_lm, split, token_normalized, with_fp32_sums, with_oom_backoff
from tests.support.hungry import SQUARES, Hungry, at_most, mean_square
from tests.support.judging import error_of
from tests.support.objectives import streamed
from tests.support.whole_batch import CONTRASTIVE, Towers, contrastive_loss, pairs

pytestmark = pytest.mark.timeout(300)

each_layout = pytest.mark.parametrize("layout", ["ddp", "find_unused", "fsdp2", "hsdp", "group"])
# The first rank's rows of 9 in each window. DDP rebuilds its buckets after the first.
SHARES = (0, 7, 9, 2)


def spread(layout, device):
    def wrap(model):
        if layout in ("ddp", "find_unused"):
            return DistributedDataParallel(model, find_unused_parameters=layout != "ddp")
        if layout in ("fsdp2", "hsdp"):
            from torch.distributed.fsdp import fully_shard

            shape, names = ((2,), ("shard",)) if layout == "fsdp2" else ((2, 1), ("copy", "shard"))
            mesh = dist.device_mesh.init_device_mesh(device, shape, mesh_dim_names=names)
            for part in (next(model.children()), model):
                fully_shard(part, mesh=mesh)
        return model

    return wrap


def own_pieces(batch, first_rows):
    rows = split(batch, 1)
    return rows[first_rows:] if dist.get_rank() else rows[:first_rows]


def on_rank_uneven(device, layout, name, options):
    batch = torch.randn(9, 3, generator=torch.Generator().manual_seed(1)).double().to(device)
    objective, reference, kind = SQUARES, mean_square, Hungry
    if name == "grad_cached":
        batch, objective, reference, kind = pairs(9, device), CONTRASTIVE, contrastive_loss, Towers
    strategy = streamed if name == "streamed" else getattr(accum_impls, name)
    options = options | {"group": dist.group.WORLD} if layout == "group" else options
    errors = []
    for last in range(1, len(SHARES) + 1):
        torch.manual_seed(0)
        model, losses = kind().to(device).double(), []

        def windows(model, shares=SHARES[:last], losses=losses):
            for share in shares:
                model.zero_grad()
                losses.append(strategy(model, own_pieces(batch, share), objective, **options).loss)

        errors.append(error_of(windows, model, batch, reference, spread(layout, device)))
        errors.append(abs(losses[-1] / reference(model, batch) - 1).item())
    return max(errors)


@each_layout
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("token_normalized", {}),
        ("token_normalized", {"sync_each": True}),
        ("loss_scaled", {}),
        ("fused", {}),
        ("grad_cached", {}),
        ("grad_cached", {"sync_each": True}),
        ("streamed", {}),
    ],
    ids=str,
)
def test_they_neither_hang_nor_skew(two_ranks, device, layout, name, options):
    assert max(two_ranks.run(on_rank_uneven, device, layout, name, options)) < 1e-12


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["naive", "no_sync"])
def test_the_means_of_means_skew_but_do_not_hang(two_ranks, device, layout, name):
    assert min(two_ranks.run(on_rank_uneven, device, layout, name, {})) > 0.1


def on_rank_traffic(device, sync_each):
    model = spread("fsdp2", device)(Hungry().to(device))
    with CollectiveCounter() as counter:
        token_normalized(model, [torch.ones(1, 3, device=device)] * 5, SQUARES, sync_each=sync_each)
    return counter.calls


def test_sync_each_reduces_both_blocks_on_the_four_other_passes(two_ranks, device):
    each, last = (two_ranks.run(on_rank_traffic, device, flag)[0] for flag in (True, False))
    assert each - last == 2 * 4


def on_rank_peak(device, sync_each, k):
    model = Transformer(BuiltinModel(vocabulary=8, width=128, mlp_width=128, layers=8, heads=2))
    model, objective = parallelize.parallelize(model.to(device), "fsdp2", 1), causal_lm()
    pieces = [dict.fromkeys(("input_ids", "labels"), torch.ones(1, 2).long())] * k

    def step():
        token_normalized(model, pieces, objective, sync_each=sync_each)
        model.zero_grad()

    step()
    return peak_of(step, torch.device(device), 0).allocated


def test_sync_each_saves_memory_whatever_k(two_ranks, device):
    last, each, each_longer = (
        max(two_ranks.run(on_rank_peak, device, *how)) for how in ((False, 2), (True, 2), (True, 4))
    )
    assert each == pytest.approx(each_longer, rel=0.15)
    assert each < last - 2**19  # the gradient has 3.5 MiB


def on_rank_short_of_memory(device, layout, when, limit):
    """Only the second rank is. The first window has DDP's broadcast of buffers."""
    torch.manual_seed(0)
    batch, strategy = torch.randn(16, 3).double().to(device), with_oom_backoff(token_normalized)
    options = {"group": dist.group.WORLD} if layout == "group" else {}

    def windows(model):
        for rows in (8, limit + 1, limit) if limit else (0,):
            model.zero_grad()
            is_short = dist.get_rank() or layout == "fsdp2"
            getattr(model, "module", model).allocate = at_most(rows if is_short else 8, device)
            strategy(model, [batch[dist.get_rank() :: 2]], SQUARES, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            error = error_of(
                windows, Hungry(when).to(device), batch, mean_square, spread(layout, device)
            )
        except torch.OutOfMemoryError as stopped:
            return str(stopped)
    return error < 1e-12, strategy.rows


@pytest.mark.parametrize("layout", ["ddp", "find_unused", "group"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_ranks_recover_together_when_one_runs_out_of_memory(two_ranks, device, layout, when):
    found = two_ranks.run(on_rank_short_of_memory, device, layout, when, 3)
    assert found == [(True, None), (True, 2)]


@pytest.mark.parametrize(("layout", "advice"), [("ddp", "single row"), ("fsdp2", "cannot safely")])
def test_where_they_cannot_they_stop_with_advice(two_ranks, device, layout, advice):
    found = two_ranks.run(on_rank_short_of_memory, device, layout, "forward", 0)
    assert [advice in each for each in found] == [True, True]


def on_rank_in_bf16(device):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4).to(device, torch.bfloat16)
    batch = (torch.randn(512, 8) + 1).to(model.weight)
    mean_square(model.double(), batch.double()).backward()
    right = model.weight.grad.clone()
    model.bfloat16().zero_grad()
    wrapped = DistributedDataParallel(model)
    with_fp32_sums(token_normalized)(wrapped, own_pieces(batch, 400), SQUARES)
    return ((model.weight.grad - right).norm() / right.norm()).item()


def test_fp32_sums_are_synced(two_ranks, device):
    assert max(two_ranks.run(on_rank_in_bf16, device)) < 2**-7
