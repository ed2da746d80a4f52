"""What the verifier does for CUDA and NCCL. Without a GPU, stand-ins play their part."""

import pickle
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from accum_bench.process import rank_pool
from accum_bench.process.calls import CallFailedError
from accum_bench.process.failures import ChildFailure
from accum_bench.process.rank_pool import RankPool
from accum_bench.process.supervisor import LEAST_SET_UP_S
from accum_bench.verify.runner import run_on_ranks
from accum_impls import split, token_normalized
from accum_impls.verify import _watchdog
from accum_impls.verify._control_group import ControlGroup
from accum_impls.verify._layout import lay_out
from accum_impls.verify._precision import _gathered
from tests.support.classifier import checked, classifier, examples

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")


def on_rank_laid_out():
    """The large tensor is saved as if it lay on this rank's GPU, and meta stands for ours."""
    rank = dist.get_rank()

    def tag(storage):
        return f"cuda:{rank}" if storage.nbytes() >= 400 else "cpu"

    share = {"large": torch.ones(1, 100 + rank), "small": torch.tensor([rank])}
    with mock.patch("torch.serialization.location_tag", tag):
        control = ControlGroup(distributed=True)
        layout = lay_out(share, lambda batch: [batch], control, torch.device("meta"))
    return [(each["large"].device.type, each["small"].item()) for each in layout.micro_batches]


def test_another_ranks_batch_arrives_on_this_ranks_device(two_ranks):
    assert two_ranks.run(on_rank_laid_out) == [[("meta", 0), ("meta", 1)]] * 2


def test_an_offloaded_shard_is_gathered_on_the_meshs_device():
    mesh = mock.Mock(ndim=1, device_type="meta", size=lambda: 2, get_local_rank=lambda: 0)

    def shard_on(device):
        local = torch.ones(2, device=device)
        return mock.Mock(
            device_mesh=mesh,
            placements=[mock.Mock(dim=0)],
            shape=(4,),
            is_cpu=local.is_cpu,
            to_local=lambda: local,
            to=shard_on,
        )

    with mock.patch.object(dist, "all_reduce") as all_reduce:
        _gathered(shard_on("cpu"))
    assert all_reduce.call_args.args[0].is_meta


def test_nccl_connects_before_a_cases_timeout_holds(monkeypatch):
    calls = mock.Mock()
    for name in ("init_process_group", "broadcast", "all_reduce", "all_gather", "reduce_scatter"):
        monkeypatch.setattr(dist, name, getattr(calls, name))
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    monkeypatch.setattr(dist.distributed_c10d, "_set_pg_timeout", calls.set_timeout)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    rank_pool._join("cuda", 15, ".")
    names = [each[0] for each in calls.mock_calls]
    assert names[:2] + names[-2:] == [
        "set_device",
        "init_process_group",
        "synchronize",
        "set_timeout",
    ]
    options = calls.init_process_group.call_args.kwargs
    assert (options["timeout"].seconds, options["device_id"].index) == (LEAST_SET_UP_S, 1)
    assert calls.set_timeout.call_args.args[0].seconds == 15


def on_rank_with_a_stand_in_for_nccl(hangs):
    """Rank 1 has a collective that ends only when its group is aborted, or else it is just slow."""
    released, pending = threading.Event(), []

    def strategy(model, micro_batches, objective):
        token_normalized(model, micro_batches, objective)
        if dist.get_rank() == 1:
            pending.append({"record_id": 7, "timeout_ms": 20, "retired": not hangs})
            released.wait(60) if hangs else time.sleep(0.1)

    def dump(includeStackTraces, onlyActive):
        return pickle.dumps({"entries": pending})

    with ExitStack() as stack:
        for place, name, value in (
            (_watchdog, "_nccl_groups", lambda: [mock.Mock(abort=released.set)]),
            (_watchdog, "_POLL_S", 0.01),
            (torch._C._distributed_c10d, "_dump_nccl_trace", dump),
        ):
            stack.enter_context(mock.patch.object(place, name, value, create=True))
        verdict = checked(strategy, classifier(), examples(), wrap=DistributedDataParallel)
    return verdict.verdict, verdict.cause, released.is_set()


def test_a_collective_that_never_ends_is_aborted_and_named(two_ranks):
    run = partial(two_ranks.run, on_rank_with_a_stand_in_for_nccl)
    assert run(hangs=True) == [("fail", "hang", False), ("fail", "hang", True)]
    assert run(hangs=False) == [("pass", None, False)] * 2


def on_rank_recorded():
    dist.all_reduce(torch.ones(1), group=ControlGroup(distributed=True)._group)
    trace = torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False, onlyActive=False)
    return set(pickle.loads(trace)["entries"][-1])


def test_torchs_flight_recorder_has_the_fields_that_the_watchdog_reads(two_ranks):
    assert two_ranks.run(on_rank_recorded)[0] >= {"record_id", "timeout_ms", "retired"}


def test_a_rank_that_nccl_ended_is_a_hang_however_much_is_printed_after_it():
    output = "Watchdog caught collective operation timeout\n" + "frame\n" * 200
    ranks = mock.Mock(
        run=mock.Mock(
            side_effect=CallFailedError("A rank died.", ChildFailure("crash", "", output))
        )
    )
    assert run_on_ranks(ranks, "naive", None, True, device="cuda", parallel="ddp").cause == "hang"


def on_gpu_checked(strategy, wrap):
    torch.manual_seed(0)
    batch = tuple(each.cuda() for each in examples())
    verdict = checked(strategy, classifier().cuda(), batch, split=partial(split, rows=3), wrap=wrap)
    return verdict, torch.cuda.max_memory_allocated(1 - dist.get_rank())


def offloaded(model):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    return fully_shard(model, offload_policy=CPUOffloadPolicy())


def one_rank_reduces_again(model, micro_batches, objective):
    token_normalized(model, micro_batches, objective)
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1, device="cuda"))


@pytest.mark.gpu
@two_gpus
def test_check_under_nccl():
    with closing(RankPool(2, "cuda", timeout=40)) as ranks:
        run = partial(ranks.run_within, LEAST_SET_UP_S, on_gpu_checked)
        for wrap in (DistributedDataParallel, offloaded):
            for verdict, on_the_other_gpu in run(token_normalized, wrap):
                assert (verdict.verdict, on_the_other_gpu) == ("pass", 0)
        answers = run(one_rank_reduces_again, DistributedDataParallel)
        assert [verdict.cause for verdict, _ in answers] == ["hang"] * 2
