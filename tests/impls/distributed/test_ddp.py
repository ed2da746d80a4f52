"""DDP's options and corners. Functions that start with `on_rank` run on both ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import accum_impls
from accum_bench.measure.collectives import CollectiveCounter
from accum_impls import Objective, causal_lm, fused, split, split_by_tokens, token_normalized
from accum_impls.verify._cases.toy_model import Architecture, ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import PLAIN
from tests.support.toy import RAGGED

pytestmark = pytest.mark.timeout(300)


def own_half(batch, first_rows):
    rows = slice(first_rows, None) if dist.get_rank() else slice(first_rows)
    return {name: value[rows] for name, value in batch.items()}


def on_rank_tuned(device, rows, options):
    torch.manual_seed(0)
    model, batch = ToyLM(Architecture(tied=True)).to(device), make_batch(rows, device=device)

    def three_windows(model):
        for _ in range(3):
            model.zero_grad(set_to_none=False)
            fused(model, split_by_tokens(own_half(batch, 2), 10), causal_lm(chunked_head=True))

    return error_of(
        three_windows, model, batch, wrap=lambda m: DistributedDataParallel(m, **options)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True},
        {"bucket_cap_mb": 1e-4},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [RAGGED, ["...", "..", *RAGGED]], ids=["ragged", "empty rank"])
def test_tuned_with_different_k_on_each_rank(two_ranks, device, rows, options):
    assert max(two_ranks.run(on_rank_tuned, device, rows, options)) < 1e-12


class TwoExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        return torch.cat([(self.first if row[0] > 0 else self.second)(row) for row in x])


def on_rank_routed(device, name, options):
    """Rank 0 uses the first expert early and not last; rank 1 never uses it."""
    torch.manual_seed(0)
    batch = {"x": torch.tensor([[1, 2], [-1, 3], [-2, 1], [-3, 2]], device=device).double()}
    objective = Objective(lambda m, b: m(b["x"]).square().sum(), lambda b: len(b["x"]))

    def three_windows(model):
        for _ in range(3):
            model.zero_grad()
            getattr(accum_impls, name)(model, split(own_half(batch, 2), 1), objective)

    return error_of(
        three_windows,
        TwoExperts().to(device),
        batch,
        reference=lambda model, batch: model(batch["x"]).square().mean(),
        wrap=lambda model: DistributedDataParallel(model, **options),
    )


@pytest.mark.parametrize("name", ["naive", "no_sync", "loss_scaled", "token_normalized", "fused"])
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_a_parameter_that_the_last_micro_batch_leaves_unused(two_ranks, device, name, options):
    assert max(two_ranks.run(on_rank_routed, device, name, options)) < 1e-12


def on_rank_traffic(device, name, k):
    model = DistributedDataParallel(ToyLM().to(device))
    pieces = [make_batch(RAGGED, device=device)] * k
    for _ in range(3):
        with CollectiveCounter() as counter:
            getattr(accum_impls, name)(model, pieces, PLAIN)
    # DDP broadcasts the buffers once for each gradient that it sends.
    return divmod(
        counter.bytes, sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    )


@pytest.mark.parametrize(
    ("name", "gradients_sent"),
    [("naive", 6), ("no_sync", 1), ("loss_scaled", 1), ("token_normalized", 1), ("fused", 1)],
)
def test_gradients_sent_in_a_window_of_six(two_ranks, device, name, gradients_sent):
    for gradients, other_bytes in two_ranks.run(on_rank_traffic, device, name, 6):
        assert gradients == gradients_sent
        assert other_bytes <= 3 * 8 * 8  # counts, then sums and counts, in 8 slots of float64


def on_rank_unwrapped(device, shared):
    torch.manual_seed(0)
    batch = make_batch(RAGGED, device=device)
    own, group = own_half(batch, 3), dist.group.WORLD if shared else None
    return error_of(
        lambda model: token_normalized(model, split(own, 2), PLAIN, group=group),
        ToyLM().to(device),
        batch if shared else own,
    )


@pytest.mark.parametrize("shared", [False, True])
def test_a_plain_model_shares_its_window_only_when_given_a_group(two_ranks, device, shared):
    assert max(two_ranks.run(on_rank_unwrapped, device, shared)) < 1e-12


def on_rank_refused(device, kind):
    model = ToyLM().to(device)
    if kind == "Tensor parallelism":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        parallelize_module(model.lm_head, init_device_mesh(device, (2,)), ColwiseParallel())
    elif kind == "FSDP1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(model, device_id=model.direction.device)
    else:
        model = DistributedDataParallel(model, static_graph=True)
    with pytest.raises((NotImplementedError, ValueError)) as caught:
        token_normalized(model, [make_batch(RAGGED, device=device)], PLAIN)
    return str(caught.value)


@pytest.mark.parametrize("kind", ["FSDP1", "Tensor parallelism", "static_graph"])
def test_what_is_not_supported_is_refused_by_name(two_ranks, device, kind):
    assert all(kind in message for message in two_ranks.run(on_rank_refused, device, kind))
