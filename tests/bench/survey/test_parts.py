import ast
import sys

import pandas as pd
import pytest
import torch

from accum_bench.errors import InputError
from accum_bench.output.terminal import ProgressDisplay
from accum_bench.results import store
from accum_bench.survey import options, records, runner
from accum_bench.survey.page import write_report

pytest.importorskip("transformers")

from accum_bench.frameworks.harness import loader_of, weights_of
from accum_bench.survey.models import every_model, model_named
from accum_bench.survey.worker import cells
from accum_bench.survey.worker.reference import Reference
from tests.support.pretrained import tiny_config

STAMP = {"started": "2026-01-01", "command": "accum-bench survey"}


def header_for(framework, model="llama"):
    return options.plan(
        options.SurveyOptions([framework], [model], False, ["equal"], [1], []), STAMP
    )[0]


def loop(run, divisor=4, clears=False, flushes=True):
    for _ in range(run.epochs):
        run.optimizer.zero_grad()
        run.optimizer.windows[-1].clear()
        for number, batch in enumerate(loader := loader_of(run), start=1):
            if clears:
                run.optimizer.zero_grad()
            (run.model(**batch).loss / divisor).backward()
            if number % run.k == 0 or (flushes and number == len(loader)):
                run.optimizer.step()
                run.optimizer.zero_grad()
    return weights_of(run.model)


@pytest.mark.parametrize(
    ("scenario", "options", "expected"),
    [
        ("equal", {}, {"verdict": "pass", "dropped": 0, "repeated": 0}),
        ("equal", {"divisor": 16}, {"cause": "divided_twice"}),
        ("equal", {"divisor": torch.tensor(0.0)}, {"cause": "non_finite"}),
        ("equal", {"clears": True}, {"cause": "gradients_lost"}),
        ("masked", {}, {"cause": "mean_of_means", "error": pytest.approx(0.25, 1e-4)}),
        ("short_window", {"flushes": False}, {"cause": "short_window", "dropped": 4, "carried": 0}),
    ],
)
def test_a_loop_with_a_known_fault(monkeypatch, scenario, options, expected):
    monkeypatch.setattr(cells, "driver_of", lambda *_: lambda run: loop(run, **options))
    found = cells.Cell("trl", {}, Reference("llama", {}, "causal-lm"), scenario).fields()
    assert {name: found[name] for name in expected} == expected
    assert "workaround" not in found  # the one that is tried does not mend these


def test_a_folder_is_shrunk_and_keeps_its_head(tmp_path):
    config = tiny_config("llama")
    config.update({"hidden_size": 4096, "num_hidden_layers": 32, "mlp_bias": True})
    config.architectures = ["LlamaForTokenClassification"]
    config.save_pretrained(tmp_path)
    found = model_named(str(tmp_path))
    model = Reference(found.model_type, found.given, found.head).model
    assert (type(model).__name__, model.config.mlp_bias) == (config.architectures[0], True)
    assert model.num_parameters() < 50_000
    with pytest.raises(InputError, match="no masked-lm for llama"):
        model_named("llama:masked-lm")


def test_all_models_are_listed_once():
    models = every_model()
    assert len({each.name for each in models}) == len(models) > 500
    assert all(each.obstacle for each in models if each.head == "object-detection")


def test_a_missing_framework_is_a_row_with_its_command(tmp_path, monkeypatch):
    ignite = options.FRAMEWORKS["ignite"]
    monkeypatch.setitem(options.FRAMEWORKS, "ignite", ignite._replace(package="absent-package"))
    store.create(tmp_path, header_for("ignite"))
    assert write_report(tmp_path).outcome[0] == 0
    (row,) = pd.read_csv(tmp_path / "summary.csv").itertuples()
    assert (row.status, row.note) == ("not installed", "pip install absent-package")


@pytest.mark.timeout(200)
def test_a_framework_that_crashes_is_a_row_with_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("raise ImportError('no such kernel')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "WORKER", "broken")
    store.create(out := tmp_path / "out", header_for("transformers"))
    runner.run_survey(records.load(out), [sys.executable], out, 60, ProgressDisplay())
    assert write_report(out).outcome[0] == 4
    (row,) = pd.read_csv(out / "summary.csv").itertuples()
    assert (row.status, row.note) == ("crash", "ImportError: no such kernel")


def test_a_users_name_stays_text(tmp_path):
    name, header = '=1 <b>|""" $\\x{$ ../a', header_for("transformers")
    header = header.model_copy(
        update={"models": [header.models[0].model_copy(update={"name": name})]}
    )
    version = header.entrants[0].version
    store.create(tmp_path, header)
    tiny = records.TinyModel(model=0, transformers=version, architecture="A", settings={"a": name})
    for record in (tiny, records.Cell(task=header.cells()[0], verdict="pass", error=0)):
        store.append(tmp_path, record)
    write_report(tmp_path)
    assert "<b>" not in (tmp_path / "index.html").read_text("utf-8")
    assert "\\<b\\>\\|" in (tmp_path / "README.md").read_text("utf-8")
    assert pd.read_csv(tmp_path / "summary.csv").model[0] == f"'{name}"
    (script,) = (tmp_path / "scripts").iterdir()
    nodes = ast.walk(ast.parse(script.read_text("utf-8")))
    assert name in [each.value for each in nodes if isinstance(each, ast.Constant)]
