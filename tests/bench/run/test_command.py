"""The command, end to end, under real torchrun."""

import re
import signal
import subprocess
import time

import pandas as pd
import psutil
import pytest
import torch

from accum_bench.output.folder import Output
from accum_bench.results import store
from accum_bench.results.schema import Timing
from accum_bench.run import launch
from accum_bench.run.command import RunOptions, run_suite
from tests import ROOT
from tests.bench.conftest import COMMAND, accum_bench
from tests.support.pretrained import tiny_config

pytestmark = pytest.mark.timeout(400)


def test_verifies_measures_and_reports(tmp_path, suite, device):
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    done = accum_bench(
        tmp_path,
        f"run tiny.toml --out 'my run' --device {device} --ranks {ranks} --repeats 2 "
        "--precision fp32 --precision fp16 --metric-lines --memory 1GiB "
        "--train 2 --seeds 2 --held-out 8 --optimizer sgd --clip 1",
    )
    assert done.returncode == 0, done.stderr
    assert "Fastest correct within 1 GiB" in done.stdout
    assert "timing 2/2" in done.stderr
    out = tmp_path / "my run"
    table = pd.read_csv(out / "summary.csv")
    assert set(table.status) == {"ok"}
    printed = re.findall(r"\bstep_ms=([\d.]+);", done.stdout)
    assert list(map(float, printed)) == pytest.approx(list(table.step_ms))
    assert (table.step_ms_low <= table.step_ms).all()
    assert table.reserved_mib.notna().all() == (device == "cuda")
    exact = table.strategy.isin(["token_normalized", "tuned", "full_batch"])
    assert list(table.verdict) == ["pass" if each else "fail" for each in exact]

    rows = table[table.precision == "fp32"].set_index("strategy")
    assert rows.grad_error["tuned"] < 1e-5 < 1e-2 < rows.grad_error["naive"]
    assert table.weight_distance[exact].max() < 1e-2 < table.weight_distance[~exact].min()
    assert rows.held_out_loss["tuned"] == pytest.approx(rows.held_out_loss["full_batch"], 1e-5)
    assert rows.peak_mib["token_normalized"] < rows.peak_mib["full_batch"]
    results = store.load(out)
    real_tokens = sum(results.header.workloads[0].lengths)
    assert list(table.tokens_per_s * table.step_ms / 1000) == pytest.approx(
        [real_tokens] * 14, 1e-4
    )
    assert {len(each.seconds_by_rank) for each in results.of(Timing)} == {ranks}
    if ranks == 2:
        sent = rows.collective_bytes
        gradient = 4 * results.header.workloads[0].parameters
        assert (sent["naive"] // gradient, sent["no_sync"] // gradient) == (2, 1)
        assert max(sent["naive"] % gradient, sent["no_sync"] % gradient) <= 3 * 8 * 8
        assert len(list(out.glob("plots/*.png"))) == 9

    page = (out / "index.html").read_bytes()
    (out / "index.html").unlink()
    assert accum_bench(tmp_path, "report 'my run'").returncode == 0
    assert (out / "index.html").read_bytes() == page


def test_a_soft_capped_config_on_the_users_data(tmp_path, suite):
    tiny_config("gemma2").save_pretrained(tmp_path)
    lines = (f'{{"question": "Count to {n}.", "answer": "{"and one " * n}"}}' for n in range(1, 6))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    done = accum_bench(
        tmp_path,
        "run tiny.toml --out out --model config.json --data rows.jsonl --strategy tuned "
        "--ranks 1 --batch 7",
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("falls back") == 1
    assert list(pd.read_csv(tmp_path / "out/summary.csv").verdict) == ["pass"]
    page = (tmp_path / "out/README.md").read_text("utf-8")
    assert "falls back" in page
    assert "rows repeat" in page


def test_failures_become_rows_and_the_sweep_goes_on(tmp_path, suite, monkeypatch):
    monkeypatch.setattr(launch, "WORKER", "tests.support.faulty_worker")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    options = {
        "strategy": ["naive", "no_sync", "tuned", "loss_scaled"],
        "ranks": [2],
        "timeout": 12,
    }
    assert run_suite(RunOptions(str(suite), options, ["cpu"], Output(tmp_path / "out"))) == 4
    table = pd.read_csv(tmp_path / "out/summary.csv")
    assert list(table.status) == ["oom", "crash", "ok", "timeout"]
    assert "SIGSEGV" in table.note[1]
    assert list(table.step_ms.notna()) == [False, False, True, False]
    assert len(list(tmp_path.glob("out/logs/*.log"))) == 3

    monkeypatch.undo()
    assert run_suite(RunOptions(str(suite), options, ["cpu"], Output(tmp_path / "out", True))) == 0
    table = pd.read_csv(tmp_path / "out/summary.csv")
    assert (set(table.status), set(table.launches)) == ({"ok"}, {1})


def stop_while_timing(folder, arguments, how, timed_before):
    """Returns how many steps have been timed."""
    process = subprocess.Popen([*COMMAND, *arguments], cwd=folder, stderr=subprocess.DEVNULL)
    try:
        results = folder / "out" / store.FILE_NAME
        while not (results.exists() and results.read_bytes().count(b'"timing"') > timed_before):
            assert process.poll() is None
            time.sleep(0.1)
        while len(children := psutil.Process(process.pid).children(recursive=True)) < 2:
            time.sleep(0.1)  # between two launches
    finally:
        process.send_signal(how)
    assert process.wait(30) == (130 if how == signal.SIGTERM else -how)
    _, remaining = psutil.wait_procs(children, timeout=20)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)
    timed = len(store.load(folder / "out").of(Timing))
    assert 0 < timed < 60
    return timed


def test_no_rank_outlives_the_command_and_resume_finishes_it(tmp_path, suite):
    arguments = [
        "run",
        "tiny.toml",
        "--out",
        "out",
        "--steps=20",
        "--repeats=3",
        "--ranks=1",
        "--strategy=naive",
    ]
    timed = stop_while_timing(tmp_path, arguments, signal.SIGTERM, 0)
    stop_while_timing(tmp_path, [*arguments, "--resume"], signal.SIGKILL, timed)
    results = tmp_path / "out" / store.FILE_NAME
    results.write_bytes(results.read_bytes() + b'{"kind":"tim')
    done = accum_bench(tmp_path, "run --resume --out out")
    assert done.returncode == 0, done.stderr
    assert "verifying" not in done.stderr
    assert len(store.load(tmp_path / "out").of(Timing)) == 60
    assert list(pd.read_csv(tmp_path / "out/summary.csv").launches) == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --strategy nosync", "Did you mean 'no_sync'?"),
        ("run --micro-batch 0", "--micro-batch: Input should be greater than 0"),
        ("run --precision bf61", "--precision: Unknown precision 'bf61'. Did you mean 'bf16'?"),
        ("run defualt", "Did you mean 'default'?"),
        ("run --data none.jsonl --device cpu", "there is no file or folder none.jsonl"),
        ("run --batch 1 --ranks 2 --device cpu", "without a row"),
        ("run --workload pop", "Did you mean 'ppo'?"),
        ("run --nnodes 2 --node-rank 0", "need --master-addr"),
        ("peers --batch 30", "4 does not divide 30"),
        ("peers --entrant lighting", "Did you mean 'lightning'?"),
        ("run --out .", "not an empty folder"),
        ("survey --framework lighting", "Did you mean 'lightning'?"),
        ("run --memory 24", "an amount with its unit"),
        ("run --train 5 --optimizer sgd --optimizer adamw", "cannot be swept"),
        ("run --resume", "needs the folder"),
        ("compare . .", "no results.jsonl"),
        ("report .", "no results.jsonl"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, arguments, message):
    (tmp_path / "README.md").write_text("mine")
    done = accum_bench(tmp_path, arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("README.md", "mine")]
