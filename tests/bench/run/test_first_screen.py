"""The recommendation, the lines for Trainer, and the order of a run's page."""

import re
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from accum_bench.cli.report import redraw
from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.results import store
from accum_bench.run.report.framework_defaults import DEFAULTS, framework_defaults
from accum_bench.run.report.page import answers
from accum_bench.run.report.snippet import trainer_lines
from accum_bench.run.report.summary import summarize
from tests import ROOT
from tests.support.pretrained import tiny_model
from tests.support.results import entry, write_results

ENTRIES = [
    entry("full_batch", [1.0] * 3, mib=40),
    entry("naive", [0.5] * 3, error=0.4, mib=5),
    entry("tuned", [2.0] * 3, mib=20),
    entry("token_normalized", [3.0] * 3, mib=10),
]


def answer_to(folder, entries, **header):
    results = store.load(write_results(folder, entries, **header))
    return answers(results, summarize(results))[0]


@pytest.mark.parametrize(("mib", "winner"), [(40, 0), (39, 2), (20, 2), (10, 3), (9, None)])
def test_the_fastest_correct_that_fits_is_recommended(tmp_path, mib, winner):
    answer = answer_to(tmp_path, ENTRIES, memory_limit=mib * 2**20)
    assert answer.winner == winner
    assert f"within {mib} MiB" in answer.headline
    assert ("No accumulation is needed" in answer.headline) == (winner == 0)
    if winner is None:
        assert "The smallest is token_normalized" in answer.headline
    else:
        assert ("tuned=True, max_tokens=16" in answer.trainer_code) == (winner == 2)


def test_when_the_full_batch_wins_its_successor_is_named(tmp_path):
    answer = answer_to(tmp_path / "wins", ENTRIES)
    assert "Once the full batch no longer fits, use tuned at micro-batch 1" in answer.headline
    assert "tuned=True" in answer.further_code["Trainer"]
    answer = answer_to(tmp_path / "ties", [ENTRIES[0], entry("tuned", [0.8, 1.1, 1.0])])
    assert "so no accumulation is needed while that fits" in answer.headline


@pytest.mark.parametrize("name", ["naive", "no_sync", "loss_scaled"])
def test_the_lines_to_copy_are_exact_on_a_short_last_batch_too(tmp_path, name):
    lucky = entry(name, [1.5] * 3)
    first = answer_to(tmp_path / "first", [lucky, ENTRIES[3]])
    second = answer_to(tmp_path / "second", [ENTRIES[0], lucky])
    for answer, code in ((first, first.code), (second, second.further_code["a plain loop"])):
        assert f"{name} at micro-batch 1" in answer.headline
        assert "so the lines to copy use token_normalized" in answer.headline
        assert "token_normalized(model" in code


def test_a_default_that_passed_by_luck_is_not_cleared():
    def said(strategy, k):
        rows = pd.DataFrame([{"strategy": strategy, "k": k, "verdict": "pass"}])
        return next(last for _, names, _, last in framework_defaults(rows) if strategy in names)

    assert said("undivided", 1) == said("naive", 1) == "not run with accumulation"
    assert "only while all micro-batches have the same number" in said("naive", 4)
    assert said("token_normalized", 4) == "✓ equals the full batch"


def test_a_stored_run_is_asked_about_another_limit(tmp_path):
    write_results(tmp_path, ENTRIES)
    assert redraw(tmp_path, "15MiB").answers[0].winner == 3
    with pytest.raises(InputError, match="with its unit"):
        redraw(tmp_path, "15")
    with pytest.raises(InputError, match="holds those of peers"):
        redraw(ROOT / "reports/peers", "15MiB")


@pytest.mark.parametrize(
    ("batch", "ranks", "size", "due"), [(16, 2, 4, (4, 2)), (15, 1, 4, (3, 5))]
)
def test_trainers_settings_keep_the_batch(batch, ranks, size, due):
    row = SimpleNamespace(strategy="fused", batch=batch, ranks=ranks, micro_batch=size)
    row.precision, row.parallel = "bf16", "ddp"
    lines = trainer_lines(row, SimpleNamespace(loss="sums", max_length=0))
    assert tuple(map(int, re.findall(r"(?:size|steps)=(\d+)", lines))) == due
    assert "bf16=True" in lines
    assert trainer_lines(row, SimpleNamespace(loss="whole_batch", max_length=0)) is None


@pytest.mark.parametrize("strategy", ["tuned", "token_normalized"])
def test_the_lines_for_trainer_give_the_full_batchs_step(tmp_path, strategy):
    pytest.importorskip("accelerate")
    transformers, model = pytest.importorskip("transformers"), tiny_model("gpt2").train()
    for dropout in (each for each in model.modules() if isinstance(each, torch.nn.Dropout)):
        dropout.p = 0.0
    rows = [Row(list(range(3, 3 + length)), 0) for length in (9, 2, 3, 7)]
    weight = model.lm_head.weight
    due = weight - torch.autograd.grad(model(**collate(rows)).loss, weight)[0]
    plain_step = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    arguments = partial(
        transformers.TrainingArguments, tmp_path, save_strategy="no", use_cpu=True, **plain_step
    )
    names = {"model": model, "collate": collate, "dataset": rows}
    names |= {"Trainer": transformers.Trainer, "TrainingArguments": arguments}
    row = SimpleNamespace(strategy=strategy, batch=4, ranks=1, micro_batch=2, precision="fp32")
    exec(trainer_lines(row, SimpleNamespace(loss="causal_lm", max_length=9)), names)
    names["trainer"].train()
    torch.testing.assert_close(weight, due)


@pytest.mark.parametrize("name", ["cpu", "gpu", "sharded"])
def test_the_order_of_the_page(name):
    page = (ROOT / "reports" / name / "README.md").read_text("utf-8")
    marks = [
        "Fastest correct",
        "for rows in",
        "make_exact(",
        "throughput-vs-memory.png",
        "| amounts to",
    ]
    marks += ["throughput-vs-micro-batch.png", "## Findings", "## All configurations"]
    assert sorted(marks, key=page.index) == marks
    assert "\n## " not in page.partition(marks[-1])[2]
    assert 0 < page.partition("## Findings")[2].partition("\n## ")[0].count("\n- ") <= 5


def test_the_frameworks_defaults_are_what_the_survey_found():
    cells = pd.read_csv(ROOT / "reports/survey/summary.csv").fillna({"cause": "none"})
    cells = cells[cells.scenario == "ragged"]
    is_new = cells.framework.isin(["transformers", "trl"]) & (cells.version != "4.45.2")
    encoders = cells.model.isin(["bert", "roberta", "distilbert", "t5"])
    found = {
        "token_normalized": cells[is_new & (cells.model == "llama")],
        "undivided": cells[is_new & encoders & (cells.framework == "transformers")],
        "naive": cells[~is_new & (cells.model == "llama")],
    }
    causes = [set(found[each.strategies[0]].cause) for each in DEFAULTS]
    assert causes == [{"none"}, {"not_divided"}, {"mean_of_means"}]
    every = (ROOT / "reports/survey-all/README.md").read_text("utf-8")
    for task in ("Sequence", "Token"):
        assert f"LlamaFor{task}Classification | ragged | 1 | not_divided" in every
    for version in cells[is_new].version.unique():
        assert version.rpartition(".")[0] in DEFAULTS[0].frameworks
