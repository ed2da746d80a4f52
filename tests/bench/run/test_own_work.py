"""A user's workload and strategy, and two nodes."""

import json
import shlex
import subprocess

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from accum_bench.errors import InputError
from accum_bench.process.rendezvous import Rendezvous
from accum_bench.results import store
from accum_bench.results.schema import Link
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.rebatch import windows_from
from tests import ROOT
from tests.bench.conftest import COMMAND, accum_bench
from tests.support.ports import two_free_ports

pytestmark = pytest.mark.timeout(400)

EXAMPLE = shlex.quote(str(ROOT / "examples/own_work.py"))


def test_two_nodes_shard_a_users_workload_and_the_first_writes_the_report(tmp_path):
    arguments = (
        f"run --workload {EXAMPLE}:images --strategy {EXAMPLE}:by_rows --strategy fused --steps 1 "
        "--repeats 1 --batch 8 --micro-batch 3 --parallel fsdp2 --device cpu --nnodes 2 "
        f"--master-addr 127.0.0.1 --master-port {two_free_ports()} --timeout 100"
    )
    command = [*COMMAND, *shlex.split(arguments), "--node-rank=1", "--out=second"]
    with subprocess.Popen(command, cwd=tmp_path) as second:
        first = accum_bench(tmp_path, f"{arguments} --node-rank 0 --out first")
        assert (first.returncode, second.wait(60)) == (0, 0), first.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["first"]
    table = pd.read_csv(tmp_path / "first/summary.csv", keep_default_na=False)
    assert list(zip(table.sync, table.verdict, table.status, strict=True)) == [
        ("", "fail", "ok"),
        ("last", "pass", "ok"),
        ("each", "pass", "ok"),
    ]
    assert list(table.tokens_per_s * table.step_ms / 1000) == pytest.approx([8] * 3, 1e-4)
    assert "2 ranks across 2 nodes under FSDP2, sync_each takes" in first.stdout
    assert len(store.load(tmp_path / "first").of(Link)) == 1


def test_a_strategy_that_is_wrong_on_a_split_is_planned_whole(tmp_path):
    done = accum_bench(
        tmp_path,
        f"plan --workload {EXAMPLE}:images --strategy {EXAMPLE}:by_rows --batch 7 --memory 1GiB "
        "--steps 1 --repeats 1 --device cpu --json plan.json",
    )
    assert "not exact on any split" in done.stdout, done.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["micro_batch_sizes"] == [7]


NUMBERS = torch.arange(7)


@pytest.mark.parametrize(
    "batches",
    [
        (NUMBERS,),
        DataLoader(TensorDataset(NUMBERS), 2),
        ((each,) for each in NUMBERS.split(4)),
        lambda rows: (NUMBERS,),
    ],
    ids=["one batch", "loader", "generator", "function"],
)
def test_batches_are_regrouped_in_order(batches):
    windows, rows_read = windows_from(batches, 3, 3)
    assert ([each.tolist() for (each,) in windows], rows_read) == (
        [[0, 1, 2], [3, 4, 5], [6, 0, 1]],
        7,
    )


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("model", "returned a Linear"),
        ("model, rows, len", "not an Objective"),
        ("model, torch.utils.data.TensorDataset(rows), objective", "Put it in a DataLoader"),
        ("model, [{'x': rows}, {'x': rows[:, :1]}], objective", "have the shapes"),
        ("model, {'x': rows, 'y': rows[:2]}, objective", "disagree on the number of rows"),
        ("1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_a_workload_that_cannot_be_used_is_named(tmp_path, returned, message):
    (tmp_path / "mine.py").write_text(
        "import torch, accum_impls\nmodel, rows = torch.nn.Linear(2, 1), torch.ones(3, 2)\n"
        f"objective = accum_impls.Objective(print, len)\ndef work(): return {returned}"
    )
    suite = load_suite("default", {"workload": f"{tmp_path}/mine.py:work"})
    with pytest.raises(InputError, match=message):
        prepare_workloads(suite, tmp_path, print)


def test_torchrun_gets_the_rendezvous_as_it_was_given():
    given = Rendezvous(nnodes=3, rdzv_backend="c10d", rdzv_endpoint="head:5", rdzv_id="job")
    assert given.for_torchrun(7, False, "10.0.0.2") == [
        "--nnodes=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=head:5",
        "--rdzv-id=job-7",
        "--rdzv-conf=is_host=False",
        "--local-addr=10.0.0.2",
    ]
