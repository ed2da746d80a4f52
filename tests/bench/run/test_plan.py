import json
import math
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.process.failures import ChildFailure
from accum_bench.process.machine import Gpu
from accum_bench.results.statistics import estimate
from accum_bench.run.plan import frameworks, measurements, memory_limit, sizes
from accum_bench.run.plan.answer import Answer
from accum_bench.run.plan.exactness import Evidence, Exactness, conclude, find_exactness
from accum_bench.run.plan.measurements import Measurer
from accum_bench.run.plan.settings import candidates, in_words
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.recipe import TextRecipe
from accum_bench.workloads.runtime.kinds import work_of
from tests.bench.conftest import accum_bench


@given(batch=st.integers(1, 500))
def test_every_candidate_keeps_every_row_and_every_divisor_is_one(batch):
    found = sizes.candidates(batch)
    assert found == sorted({-(-batch // k) for k in range(1, batch + 1)})
    assert all(sum(sizes.sizes_of(batch, rows)) == batch for rows in found)
    for limit in (1, len(found) // 2 + 1):
        timed = sizes.worth_timing(found[:limit], batch)
        assert timed[-1] == found[limit - 1]
        assert any(batch % rows == 0 for rows in timed)


def test_the_remainder_is_kept():
    assert sizes.sizes_of(10, 4) == [4, 4, 2]  # where 10 // 4 passes of 4 train on 8


def test_amounts_of_memory():
    amounts = {
        "2GiB": 2**31,
        "2 gb": 2 * 10**9,
        "1.5G": 3 * 2**29,
        "300MB": 3 * 10**8,
        "64Mi": 2**26,
    }
    assert {text: sizes.bytes_in(text) for text in amounts} == amounts
    for text in ("24", "0GB", "-1GB", "lots"):
        with pytest.raises(InputError, match="with its unit"):
            sizes.bytes_in(text)


def test_a_limit_left_out_is_the_cards_or_half_of_what_is_free(tmp_path, monkeypatch):
    gpus = [Gpu("large", 80, True), Gpu("small", 24, True)]
    assert [memory_limit.default_limit(gpus, n)[0] for n in (1, 2)] == [80 * 2**30, 24 * 2**30]
    monkeypatch.setattr(memory_limit, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=800))
    for container, due in [("max", 200), ("400", 100)]:
        (tmp_path / "memory.max").write_text(container)
        assert memory_limit.default_limit([], 2)[0] == due


def test_ranks_share_every_row():
    measurer = Measurer(None, "token_normalized", 13, "cpu", "fp32", 60, ranks=2)
    workload, times = SimpleNamespace(head="", loss="causal_lm"), {3: estimate([1.0])}
    answer = Answer(measurer, workload, Exactness("any"), 2**21, {3: 2**20}, times, 3, [])
    assert answer.fields()["micro_batch_sizes_by_rank"] == [[3, 3, 1], [3, 3]]
    assert "2 × 3 + 1 on the fullest of 2 ranks" in next(answer.lines())
    assert "6 or 7 examples on each of 2 ranks" in list(answer.lines())[1]
    assert "--batch 14" in next(answer.for_frameworks(None, []))


def test_the_printed_loop_has_the_micro_batches_and_the_precision_that_were_timed(suite, tmp_path):
    (prepared,) = prepare_workloads(load_suite(str(suite), {}), tmp_path, print)
    measurer = Measurer(prepared.recipe, "token_normalized", 8, "cpu", "bf16", 60)
    times = {3: estimate([1.0])}
    answer = Answer(measurer, prepared.workload, Exactness("any"), 2, {3: 1}, times, 3, [])
    work, seen = work_of(prepared.recipe), []
    model, rows = work.build_model(), sorted(work.rows(8, 0), key=lambda row: len(row.ids))

    def note(module, arguments, batch):
        seen.append((batch["input_ids"].shape, torch.is_autocast_enabled("cpu")))

    model.register_forward_pre_hook(note, with_kwargs=True)
    names = {"model": model, "collate": work.collate, "loader": [rows]}
    names["optimizer"] = torch.optim.SGD(model.parameters())
    exec(textwrap.dedent(list(answer.lines())[1]), names)
    timed = [(each["input_ids"].shape, True) for each in work.micro_batches(rows, 3, 0, 1)]
    assert seen[-3:] == timed  # after causal_lm() has tried the model on one row
    assert len({shape[1] for shape, _ in timed}) > 1


@pytest.mark.timeout(300)
def test_a_mean_of_means_has_no_plan_on_two_ranks_even_without_a_split(suite, tmp_path):
    (prepared,) = prepare_workloads(load_suite(str(suite), {}), tmp_path, print)
    measurer = Measurer(prepared.recipe, "no_sync", 8, "cpu", "fp32", 120, ranks=2)
    found = find_exactness(measurer, 1, False)
    assert found.splits == "none"
    assert re.fullmatch(r"no_sync is off by \S+ even without a split on 2 ranks", found.reason)


WHOLE, EVEN, UNEVEN = (4, 4), (4, 2), (5, 2)
EXACT = {WHOLE: 0, EVEN: 0, UNEVEN: 0}
NO_ROOM = ChildFailure("oom", "out of memory", "")


@pytest.mark.parametrize(
    ("errors", "has_equal_counts", "splits", "said"),
    [
        (EXACT, False, "any", ""),
        ({}, False, "unknown", "out of memory"),
        ({WHOLE: 0}, False, "unknown", "out of memory"),
        ({WHOLE: 0, EVEN: 0}, False, "unknown", "out of memory"),
        ({WHOLE: 0, EVEN: 0}, True, "even", "could be shown"),
        (EXACT | {EVEN: 1e-7}, False, "any", ""),
        (EXACT | {EVEN: 1e-5}, False, "whole", "not exact on any split"),
        (EXACT | {WHOLE: math.nan}, False, "none", "even without a split"),
        (EXACT | {EVEN: 0.1}, False, "whole", "not exact on any split"),
        (EXACT | {UNEVEN: 0.1}, True, "even", "is exact only"),
    ],
)
def test_only_splits_that_were_checked_are_exact(errors, has_equal_counts, splits, said):
    evidence = Evidence([], errors, NO_ROOM, has_equal_counts)
    found = conclude("token_normalized", evidence, has_equal_counts)
    assert (found.splits, said in found.reason) == (splits, True)


def test_rows_that_are_alike_by_chance_do_not_clear_a_users_strategy():
    assert conclude("own.py:loop", Evidence([], EXACT, None, True), False).splits == "unknown"


RANDOM = """
import torch
from accum_impls import Objective

def work():
    loss = lambda model, rows: model(rows + torch.randn_like(rows)).square().sum()
    return torch.nn.Linear(4, 1), torch.randn(16, 4), Objective(loss, len)
"""


def test_no_answer_is_no_plan(tmp_path):
    (tmp_path / "own.py").write_text(RANDOM)
    options = "--workload own.py:work --batch 8 --memory 1GiB --device cpu --json plan.json"
    done = accum_bench(tmp_path, f"plan {options}")
    assert (done.returncode, done.stdout) == (3, "")
    assert "random even with its dropout off" in done.stderr
    assert not (tmp_path / "plan.json").exists()


def checked(framework, recipe, batch_fits=False):
    pytest.importorskip("lightning" if framework == "lightning" else "accelerate")
    from accum_bench.run.plan.trial import check_settings

    settings = candidates(framework, 4, 3, batch_fits)
    return in_words(framework, settings, check_settings(framework, settings, recipe, 1, Path.cwd()))


def text_recipe(folder, model_type, lengths):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = {"model_type": model_type, "num_attention_heads": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    rows = [Row(list(range(3 + n, 3 + n + length)), 1) for n, length in enumerate(lengths)]
    return TextRecipe(model=str(folder / "config.json"), max_length=48, rows=rows)


# Only the last row differs, and only beyond the length at which the check cuts rows.
RAGGED, EQUAL = [40] * 11 + [41], [40] * 12
PLAIN = "per_device_train_batch_size=4, gradient_accumulation_steps=3"
LINE = "accum_impls.make_exact(trainer)"


@pytest.fixture
def refusing(monkeypatch):
    """As make_exact does with transformers 4."""

    def refuse(trainer):
        raise ValueError("It is too old.")

    pytest.importorskip("transformers")
    monkeypatch.setattr("accum_bench.run.plan.trial.make_exact", refuse)


def test_trainer_is_offered_as_it_comes_where_it_is_exact(tmp_path):
    plain, last = checked("transformers", text_recipe(tmp_path, "llama", RAGGED)).split("\n")
    assert plain == f"Trainer: {PLAIN}."
    assert last.endswith(f"short last window, add {LINE}.")


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_trainer_is_mended_where_it_miscounts(tmp_path, model_type, refusing):
    lines = checked("transformers", text_recipe(tmp_path, model_type, EQUAL))
    wrong, refusal, instead = lines.split("\n")
    assert refusal == "  make_exact is not offered. It is too old."
    assert "not exact" in wrong
    assert "one more for each row" in wrong
    assert instead.endswith(f"{PLAIN}, after model.loss_type = 'ForCausalLM'.")


CLASSIFIER = """
import torch, transformers
from accum_impls import Objective

def work():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.BertConfig(vocab_size=64, **sizes)
    model = transformers.BertForSequenceClassification(config)
    batch = {"input_ids": torch.randint(64, (12, 6)), "labels": torch.randint(2, (12,))}
    count = lambda batch: len(batch["labels"])
    return model, batch, Objective(lambda model, batch: model(**batch).loss * count(batch), count)
"""


def test_trainer_is_mended_where_it_never_divides(tmp_path, refusing):
    pytest.importorskip("transformers")
    (tmp_path / "classifier.py").write_text(CLASSIFIER)
    options = {"workload": f"{tmp_path}/classifier.py:work", "batch": 12, "ranks": 1, "steps": 1}
    (prepared,) = prepare_workloads(load_suite("default", options), tmp_path, print)
    wrong, _, instead = checked("transformers", prepared.recipe).split("\n")
    assert "never divided by k" in wrong
    assert instead.endswith(f"{PLAIN}, after model.accepts_loss_kwargs = False.")


@pytest.mark.parametrize("head", ["causal-lm", "masked-lm", None])
def test_memory_and_time_are_measured_with_the_models_dropout(suite, tmp_path, monkeypatch, head):
    pytest.importorskip("transformers")
    config = text_recipe(tmp_path, "bert", []).model
    (tmp_path / "own.py").write_text(CLASSIFIER)
    options = {"model": f"{config}:{head}"} if head else {"workload": f"{tmp_path}/own.py:work"}
    (prepared,) = prepare_workloads(load_suite(str(suite), options), tmp_path, print)

    def drops(recipe):
        layers = (e for e in work_of(recipe).build_model().modules() if type(e) is torch.nn.Dropout)
        return any(each.training and each.p for each in layers)

    jobs = []
    monkeypatch.setattr(measurements, "launch", lambda job, _: jobs.append(job))
    measurer = Measurer(prepared.recipe, "token_normalized", 8, "cpu", "fp32", 60)
    measurer.peaks([2], 2**30)
    measurer.seconds([2], 1)
    assert [drops(job.recipe) for job in jobs] == [True, True]
    assert not drops(prepared.recipe)


def test_a_named_classifier_is_checked_in_trainer_too(suite, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "a.csv").write_text("text,label\n" + "a,x\nb c,y\nd e f,y\n" * 4)
    options = {"model": "bert", "data": str(tmp_path / "a.csv"), "batch": 12}
    (prepared,) = prepare_workloads(load_suite(str(suite), options), tmp_path, print)
    wrong, instead = checked("transformers", prepared.recipe).split("\n")
    assert "never divided by k" in wrong
    assert instead.endswith(f"{PLAIN}, and the line {LINE}.")


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_averaged_means_are_offered_only_where_they_are_exact(tmp_path, framework, request):
    equal = checked(framework, text_recipe(tmp_path, "llama", EQUAL))
    assert re.match(r"\w+: batch_size=4, \w+=3\.\n", equal)
    ragged = text_recipe(tmp_path, "llama", RAGGED)
    mended = r"averaged.\n  Exact instead: batch_size=4, \w+=3, and the line accum_impls.make_exact"
    assert re.search(mended, checked(framework, ragged))
    request.getfixturevalue("refusing")
    assert checked(framework, ragged).endswith("\n  Exact instead: the loop above.")
    assert re.search(r"instead: batch_size=12, \w+=1\.$", checked(framework, ragged, True))


def test_a_framework_that_is_not_installed_is_not_offered(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(frameworks, "find_spec", lambda _: None)
    bench = Measurer(None, "token_normalized", 12, "cpu", "fp32", 60)
    lines = list(frameworks.framework_lines(bench, 1, 4, True))
    assert len(lines) == 3
    assert all("not checked" in line and "pip install" in line for line in lines)
    assert not any("=" in line for line in lines)


@pytest.mark.timeout(400)
def test_a_prime_batch_is_planned_within_the_memory(tmp_path):
    command = [sys.executable, "-m", "accum_bench", "plan", "--batch=13", "--memory=32MiB"]
    command += ["--max-length=64", "--steps=1", "--repeats=1", "--device=cpu", "--json=plan.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert sum(plan["micro_batch_sizes"]) == 13
    assert max(plan["micro_batch_sizes"]) < 13
    assert 14 < plan["peak_mib"] <= 32  # weights, gradient and AdamW's state take 14
    assert "too large" in done.stdout
    assert "Trainer: not " in done.stdout  # the built-in model takes no count of targets


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_a_batch_is_planned_on_a_gpu(tmp_path):
    done = accum_bench(tmp_path, "plan --batch 13 --memory 1GiB --device cuda --json plan.json")
    assert done.returncode == 0, done.stderr
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert sum(plan["micro_batch_sizes"]) == 13
    assert 14 < plan["peak_mib"] <= 1024
