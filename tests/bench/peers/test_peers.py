"""The frameworks beside our strategies."""

import pandas as pd
import pytest
import torch

from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.measure.flops import useful_flops
from accum_bench.peers import trials
from accum_bench.peers.command import _installed, _on
from accum_bench.peers.drivers.epoch import Epoch
from accum_bench.peers.entrants import ENTRANTS
from accum_bench.peers.summary import outcome, summarize
from accum_bench.results import store
from accum_bench.results.schema import Configuration, EpochTiming
from accum_bench.workloads.recipe import TextRecipe
from accum_impls import pack
from tests.bench.conftest import accum_bench
from tests.bench.run.test_report import REPORTS
from tests.support.pretrained import tiny_config, tiny_model

pytestmark = pytest.mark.timeout(400)


def test_each_peer_gets_its_verdict_and_its_speed(tmp_path, device):
    for package in ("trl", "lightning"):
        pytest.importorskip(package)
    tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "datasets.py").write_text("raise SystemExit('a file of the user was imported')")
    names = ["trainer_kept_logits", "trainer_flattening", "trl_padding_free", "tuned"]
    names += ["trainer_tuned"]
    names += ["trainer_liger", "trainer_liger_flattening"] if device == "cuda" else []
    names += ["accelerate", "lightning"]
    done = accum_bench(
        tmp_path,
        f"peers --model config.json --batch 6 --micro-batch 2 --repeats 1 --device {device} "
        f"--out out {' '.join(f'--entrant {name}' for name in names)}",
        isolated=True,
    )
    assert done.returncode == 0, done.stderr
    table = pd.read_csv(tmp_path / "out/summary.csv").set_index("strategy")
    assert list(table.verdict) == ["pass"] * (len(names) - 2) + ["fail", "fail"]
    assert table.speed_ratio.drop(["tuned", "trainer_tuned"]).max() == 1
    tokens = sum(store.load(tmp_path / "out").header.workloads[0].lengths[:12])
    assert list(table.tokens_per_s * table.step_ms / 500) == pytest.approx(
        [tokens] * len(names), 1e-4
    )
    assert ("only with Triton" in (tmp_path / "out/README.md").read_text()) == (device == "cpu")
    assert "the speed of the fastest peer" in done.stdout


def test_an_entrant_that_skips_a_row_is_noticed(tmp_path, monkeypatch):
    tiny_config("llama").save_pretrained(tmp_path)
    rows = [Row([number] * 9, 1) for number in range(1, 5)]
    recipe = TextRecipe(model=str(tmp_path / "config.json"), max_length=9, rows=rows)
    own = {"workload": "", "device": "cpu", "precision": "fp32", "parallel": "none", "timed": True}
    configuration = Configuration(**own, batch=4, ranks=1, strategy="tuned", micro_batch=1)
    trial = trials.Trial(recipe, 1, 0, configuration, tmp_path)
    monkeypatch.setattr(trials.gc, "freeze", lambda: None)
    assert trials.time_epoch(trial, 0).same_work
    monkeypatch.setattr("accum_impls.pack", lambda *args: pack(*args)[:3])
    assert not trials.time_epoch(trial, 0).same_work


def test_and_then_has_no_speed():
    results = store.load(next(each.parent for each in REPORTS if each.parent.name == "peers"))
    place = results.records.index(timing := results.of(EpochTiming)[0])
    results.records[place] = timing.model_copy(update={"same_work": False})
    frame = summarize(results)
    assert frame.tokens_per_s.isna().tolist() == [i == timing.configuration for i in frame.index]
    assert outcome(frame)[0] == 3


def test_each_entrant_of_a_cpu_is_in_a_committed_report():
    folders = (each.parent for each in REPORTS if each.parent.name.startswith("peers"))
    names = {name for each in folders for name in summarize(store.load(each)).strategy}
    assert names == set(_on("cpu", []))


@pytest.mark.parametrize(
    ("name", "package", "too_old", "enough"),
    [
        ("trainer_group_by_length", "transformers", "5.1.0", "5.2.0"),
        ("trainer_batch_rebalance", "transformers", "5.5.0", "5.17.0.dev0"),
        ("trl_batch_rebalance", "transformers", "5.16.1", "6.0.0"),
        ("trainer_kept_logits", "transformers", "5.20.0", "5.21.0"),
        ("trl", "trl", "1.6.0", "1.10.0"),
    ],
)
def test_an_entrant_refuses_a_release_without_its_setting(
    monkeypatch, name, package, too_old, enough
):
    pytest.importorskip("trl")
    versions = {"transformers": "5.27.1", "trl": "1.20.0", package: too_old}
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    with pytest.raises(InputError, match=f"{name} needs {package}>=.*--entrant"):
        _installed([name])
    versions[package] = enough
    assert ENTRANTS[name].framework in _installed([name])


def test_ligers_entrants_need_a_gpu():
    assert {*_on("cuda", [])} - {*_on("cpu", [])} == {"trainer_liger", "trainer_liger_flattening"}
    with pytest.raises(InputError, match="needs a GPU"):
        _on("cpu", ["trainer_liger"])


def test_trainer_is_not_given_a_sampler_that_it_would_ignore():
    pytest.importorskip("transformers")
    from accum_bench.peers.drivers.with_transformers import options

    epoch = Epoch(None, None, [], 4, 2, 8, "fp32", torch.device("cpu"), print)
    assert options(epoch, "group_by_length")["train_sampling_strategy"] == "group_by_length"
    with pytest.raises(ValueError, match="has no sampler renamed"):
        options(epoch, "renamed")


def test_useful_work_is_six_flops_for_each_weight_and_token():
    body = 2 * (2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24)
    due = 6 * (10 * body + 2 * 16 * 10**2 + 3 * 300 * 16)
    assert useful_flops(tiny_model("llama"), [Row([1] * 10, 7)]) == due
