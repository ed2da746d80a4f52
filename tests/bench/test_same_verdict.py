"""The same error gets the same verdict in check, run, peers, survey and audit."""

import inspect

import pandas as pd
import pytest
import torch

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.frameworks.harness import loader_of, weights_of
from accum_bench.peers import summary, trials
from accum_bench.peers.drivers import with_accum_impls
from accum_bench.results.schema import Configuration
from accum_bench.survey.worker import cells
from accum_bench.survey.worker.reference import Reference
from accum_bench.workloads.recipe import TextRecipe
from accum_impls import causal_lm, split
from accum_impls.verify._comparison import compare
from accum_impls.verify._policy import judge_two_runs
from accum_impls.verify._precision import gradient_left_by
from studies.calibration import loops, specimens
from tests import ROOT
from tests.bench.conftest import accum_bench
from tests.support.classifier import checked
from tests.support.pretrained import tiny_config, tiny_model

pytestmark = pytest.mark.timeout(400)

# How much too much the first micro-batch weighs. The error is about half of that.
VERDICTS = {0: "pass", 2e-8: "pass", 2e-5: "fail", 1e-2: "fail"}
ROWS = [Row([3 + (7 * row + 5 * n) % 200 for n in range(5 + row)], 1) for row in range(4)]


def tilted(by):
    def strategy(model, pieces, objective):
        weight = loops.right_weight(model, pieces, objective)
        loops.accumulate(model, pieces, objective, lambda p: weight * (1 + by * (p is pieces[0])))

    return strategy


def rounds_badly(model, pieces, objective):
    loops.times(
        1.001 if next(model.parameters()).dtype == torch.float32 else 1, model, pieces, objective
    )


@pytest.mark.parametrize(("by", "verdict"), VERDICTS.items())
def test_check(by, verdict):
    assert checked(tilted(by)).verdict == verdict


def test_run(tmp_path, suite):
    due = VERDICTS
    lines = [f"by_{number} = tilted({by})" for number, by in enumerate(due)]
    imports = [
        "import sys, torch",
        f"sys.path.append({str(ROOT / 'bench')!r})",
        "from studies.calibration import loops",
        "from studies.calibration.specimens import accumulates_in_bf16",
    ]
    sources = map(inspect.getsource, (tilted, rounds_badly))
    (tmp_path / "own.py").write_text("\n".join([*imports, *sources, *lines]))
    rounded = [specimens.accumulates_in_bf16, rounds_badly]
    names = [*(line.split()[0] for line in lines), *(each.__name__ for each in rounded)]
    options = " ".join(f"--strategy own.py:{name}" for name in names)
    done = accum_bench(tmp_path, f"run tiny.toml --out out --ranks 1 --device cpu {options}")
    assert done.returncode == 0, done.stderr
    assert list(pd.read_csv(tmp_path / "out/summary.csv").verdict) == [
        *due.values(),
        "fail",
        "fail",
    ]
    assert [checked(each).cause for each in rounded] == ["precision_loss"] * 2


@pytest.mark.parametrize(("by", "verdict"), VERDICTS.items())
def test_peers(tmp_path, monkeypatch, by, verdict):
    def train(epoch, **settings):
        pieces = split(collate(epoch.rows), epoch.micro_batch)
        tilted(by)(epoch.model, pieces, causal_lm())
        epoch.optimizer.step()

    monkeypatch.setattr(with_accum_impls, "train", train)
    monkeypatch.setattr(trials, "matmul_rate", lambda *_: 1)
    tiny_config("llama").save_pretrained(tmp_path)
    recipe = TextRecipe(model=str(tmp_path / "config.json"), max_length=9, rows=ROWS)
    own = {"workload": "", "device": "cpu", "precision": "fp32", "parallel": "none", "timed": True}
    configuration = Configuration(**own, batch=4, ranks=1, strategy="tuned", micro_batch=1)
    trial = trials.Trial(recipe, 1, 0, configuration, tmp_path)
    trials.compute_oracle(trial)
    assert summary._verdict(trials.check(trial)) == verdict


@pytest.mark.parametrize(("by", "verdict"), VERDICTS.items())
def test_survey(monkeypatch, by, verdict):
    def train(run):
        for position, batch in enumerate(loader_of(run)):
            (run.model(**batch).loss * (1 + by * (position == 0)) / run.k).backward()
        run.optimizer.step()
        return weights_of(run.model)

    pytest.importorskip("transformers")
    monkeypatch.setattr(cells, "driver_of", lambda *_: train)
    cell = cells.Cell("trl", {}, Reference("llama", {}, "causal-lm"), "equal")
    assert cell.fields()["verdict"] == verdict


@pytest.mark.parametrize(("by", "verdict"), VERDICTS.items())
def test_the_rule_of_an_audit(by, verdict):
    def judged(width, dtype):
        model, batch = tiny_model("llama").to(dtype), collate(ROWS)
        split_up, whole = (
            gradient_left_by(lambda _, s=s, p=p: s(model, p, causal_lm()), model, width)
            for s, p in ((tilted(by), split(batch, 1)), (tilted(0), [batch]))
        )
        return judge_two_runs(compare(split_up, whole), width)

    first = judged("fp32", torch.float32)
    assert (judged("fp64", torch.float64) if first == "needs_float64" else first) == verdict
