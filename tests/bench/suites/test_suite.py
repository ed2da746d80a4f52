"""Suites, options, the choice of device, and the order of tasks."""

import os

import pytest
import torch

from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.process import machine
from accum_bench.process.machine import Gpu
from accum_bench.run.schedule import schedule, with_warm_ups
from accum_bench.suites.hardware import fit_to_gpus, fitting_suite
from accum_bench.suites.suite import configurations, load_suite
from accum_bench.workloads.recipe import TextRecipe

REQUIRED = {"naive", "no_sync", "loss_scaled", "token_normalized", "tuned", "undivided"}
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def expand(name="default", **overrides):
    return configurations(load_suite(name, overrides), "w", "cpu")


@pytest.mark.parametrize("name", ["default", "gpu"])
def test_builtin_suites_cover_the_ground(name):
    timed = [each for each in expand(name) if each.timed]
    for ranks in (1, 2):
        own = [each for each in timed if each.ranks == ranks]
        assert {each.strategy for each in own} == REQUIRED | {"full_batch"}
        assert len(own) == 3 * len(REQUIRED) + 1
    assert any(each.precision == "fp16" for each in expand(name))


def test_options_give_just_what_they_name():
    found = expand(strategy=["naive", "full_batch", "naive"], micro_batch=[3], batch=[7], ranks=[2])
    assert [(each.strategy, each.micro_batch) for each in found] == [
        ("naive", 3),
        ("full_batch", 4),
    ]
    assert expand(steps=1) == expand()


def test_sharding_tries_both_syncs_where_a_strategy_has_them():
    options = {"strategy": ["no_sync", "fused"], "micro_batch": [1], "parallel": ["ddp", "fsdp"]}
    assert [(e.parallel, e.strategy) for e in expand(**options) if e.sync_each] == [
        ("fsdp2", "fused")
    ]


def test_a_suite_file_needs_only_what_differs(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('steps = 7\n[sweep]\nstrategy = "tuned"\n')
    suite = load_suite(str(path), {})
    assert (suite.steps, suite.sweep.strategy, suite.sweep.ranks) == (7, ["tuned"], [1, 2])
    assert suite.also_verify == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[sweep]\nmicrobatch = 2", "sweep: Unknown key 'microbatch'. Did you mean 'micro_batch'"),
        ("steps = 0", "steps: Input should be greater than 0, not 0"),
        ("[builtin_model]\nheads = 5", "multiple of twice"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_wrong_suite_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_suite(str(tmp_path / "mine.toml"), {})


def test_configurations_take_turns_in_fresh_launches():
    found = expand(strategy=["naive", "tuned"], micro_batch=[1, 2], ranks=[2])
    recipe = TextRecipe(model="", max_length=3, rows=[Row([1, 2, 3], 1)])
    (launches,) = schedule(found, {"w": recipe}, steps=2, repeats=3)
    assert [each.ranks for each in launches] == [1, 2, 2, 2, 2]
    assert [task.stage for task in launches[0].tasks] == ["oracle", "skew", "baseline"]
    for launch in launches[2:]:
        tasks = with_warm_ups(launch.tasks)
        rounds = [tasks[start : start + 4] for start in (0, 4, 8)]
        assert [{task.configuration for task in each} for each in rounds] == [{0, 1, 2, 3}] * 3
        assert [{task.stage for task in each} for each in rounds] == [
            {"warm_up"},
            {"timing"},
            {"timing"},
        ]


@pytest.fixture
def driver_shows_a_gpu(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: A card (UUID: GPU-0)'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@without_gpu
@pytest.mark.usefixtures("driver_shows_a_gpu")
def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    with pytest.raises(InputError, match=r"cannot use .* --device cpu"):
        machine.choose_devices(["auto"])
    assert machine.choose_devices(["cpu"]) == (["cpu"], [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.choose_devices(["auto"]) == (["cpu"], [])


FAKE_TORCH = """
import types
cards = {cards}
def ones(*shape, device):
    if cards[device]:
        raise RuntimeError(cards[device] + "\\nMore advice.")
    return Ones()
class Ones:
    __matmul__ = sum = item = lambda self, *others: self
card = types.SimpleNamespace(total_memory=2**34, major=8, name="A card")
cuda = types.SimpleNamespace(
    init=int, device_count=lambda: len(cards), get_device_properties=lambda index: card
)
"""
FULL = "CUDA error: out of memory"


def choose_among(cards, folder, monkeypatch):
    """`cards` holds the error that each GPU raises, if any."""
    (folder / "torch.py").write_text(FAKE_TORCH.format(cards=cards))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(["5", "GPU-ab", "2"][: len(cards)]))
    return machine.choose_devices(["auto"])


@pytest.mark.usefixtures("driver_shows_a_gpu")
def test_a_full_gpu_is_left_out(tmp_path, monkeypatch, capsys):
    found = choose_among([FULL, "", ""], tmp_path, monkeypatch)
    assert found == (["cuda"], [Gpu("A card", 16, has_bf16=True)] * 2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-ab,2"
    assert capsys.readouterr().err == f"GPU 5 is left out: {FULL}\n"


@pytest.mark.usefixtures("driver_shows_a_gpu")
@pytest.mark.parametrize(
    ("error", "advice"), [(FULL, "nvidia-smi"), ("no kernel image", "Install a build")]
)
def test_without_a_usable_gpu_the_advice_fits_the_cause(tmp_path, monkeypatch, error, advice):
    with pytest.raises(InputError, match=f"{error}.*{advice}"):
        choose_among([error], tmp_path, monkeypatch)


@pytest.mark.gpu
def test_a_gpu_is_picked_by_itself():
    devices, gpus = machine.choose_devices(["auto"])
    assert (devices, len(gpus)) == (["cuda"], torch.cuda.device_count())


def test_the_suite_fits_the_gpus():
    old, small = Gpu("old", 14.6, has_bf16=False), Gpu("small", 8, has_bf16=True)
    assert fitting_suite(["cuda"], [old]) == "gpu"
    assert fitting_suite(["cuda"], [small]) == "default"
    sweep = fit_to_gpus(load_suite("gpu", {}), [old], set()).sweep
    assert (sweep.ranks, sweep.precision) == ([1], ["fp16"])
    with pytest.raises(InputError, match="2 ranks need as many GPUs"):
        fit_to_gpus(load_suite("gpu", {"ranks": [1, 2]}), [old], {"ranks"})
