"""The gpu suite's workload of real size, and the whole suite at a small scale."""

import pandas as pd
import pytest

from accum_bench.process.machine import Gpu
from accum_bench.results import store
from accum_bench.results.schema import MatrixRate
from accum_bench.suites.hardware import at_real_size
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from tests import ROOT
from tests.bench.conftest import accum_bench

SMALLER = {
    "32768": "512",
    "width = 768": "width = 24",
    "mlp_width = 2048": "mlp_width = 16",
    "layers = 12": "layers = 1",
    "heads = 12": "heads = 2",
    "least_gpu_gib = 21": "least_gpu_gib = 0",
    "least_gpu_gib = 36": "least_gpu_gib = 999",
    "least_gpu_gib = 70": "least_gpu_gib = 999",
    "[256]": "[48]",
    "[2048]": "[160]",  # the oracle still takes that batch in three parts
    "= 448": "= 24",
    "ranks = [1, 2]": "ranks = [1]",
    "[4, 8, 16]": "[16]",
    "steps = 3": "steps = 1",
    "repeats = 3": "repeats = 1",
}


def test_a_large_card_gets_a_billion_parameters_and_long_rows(tmp_path):
    gpu = load_suite("gpu", {})
    assert at_real_size(gpu, [Gpu("small", 14.6, has_bf16=False)]) is None
    assert at_real_size(load_suite("gpu", {"batch": 8}), [Gpu("H100", 79, has_bf16=True)]) is None
    suite = at_real_size(gpu, [Gpu("H100", 79, has_bf16=True)])
    workload = prepare_workloads(suite, tmp_path, print)[0].workload
    assert (round(workload.parameters / 1e9, 1), max(workload.lengths)) == (1, 2048)
    for start in range(0, 128 * suite.steps, 128):
        assert sum(workload.lengths[start : start + 128]) >= 64_000
    assert min(workload.targets) > 0


@pytest.mark.timeout(400)
def test_the_gpu_suite_scaled_down(tmp_path, device):
    text = (ROOT / "bench/accum_bench/suites/gpu.toml").read_text()
    for old, new in SMALLER.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "small.toml").write_text(text)
    done = accum_bench(tmp_path, f"run small.toml --out out --device {device}")
    assert done.returncode == 0, done.stderr
    table = pd.read_csv(tmp_path / "out/summary.csv")
    long = table[table.workload.str.endswith("joined")].set_index("strategy")
    assert list(long.verdict) == ["pass", "pass"]
    assert long.padded_per_real["tuned"] == 1 < long.padded_per_real["token_normalized"]
    assert len(store.load(tmp_path / "out").of(MatrixRate)) == 2
    assert done.stdout.count("GFLOP/s") == 2
