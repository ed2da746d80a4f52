"""A slice of the survey on the real frameworks, held against the committed report."""

import re
import subprocess
import sys

import pandas as pd
import pytest

from accum_bench.compare import compare
from accum_bench.results import store
from tests import ROOT
from tests.bench.conftest import accum_bench

pytestmark = pytest.mark.timeout(400)
COMMITTED = ROOT / "reports/survey"


def survey(folder, options):
    done = accum_bench(folder, f"survey --out out {options}", isolated=True)
    assert done.returncode == 0, done.stderr
    changes = compare(COMMITTED, folder / "out", 0)
    assert (changes.worse, changes.better) == ([], [])
    return pd.read_csv(folder / "out/summary.csv")


def test_trainer_and_its_stand_alone_script(tmp_path):
    pytest.importorskip("accelerate")
    models = " ".join(f"--model {name}" for name in ("llama", "gpt2", "t5", "bert", "mixtral"))
    table = survey(tmp_path, f"--framework transformers {models} --ranks 1 --scenario equal")
    rows = table.set_index("model")
    assert list(rows.cause.fillna("")) == [
        *["", "miscounted_denominator", "not_divided", "not_divided", "batch_coupled"]
    ]
    assert list(rows.grad_error[:4]) == pytest.approx([0, 1 / 12, 3, 3], abs=1e-5)
    assert list(rows.workaround[1:4]) == ["make_exact"] * 3
    assert list(rows.exact_verdict) == [*["pass"] * 4, "refused"]
    assert "16 × 2" in (page := (tmp_path / "out/README.md").read_text("utf-8"))
    assert "a step has 8 rows of the 32" in page

    script = tmp_path / "out" / rows.script["bert"]
    assert not re.search(r"import.*accum_|accum_\w+.* import", script.read_text("utf-8"))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert "relative error 3, size x 4 " in done.stdout, done.stderr


def test_the_other_frameworks_on_two_ranks(tmp_path):
    for package in ("trl", "lightning", "ignite"):
        pytest.importorskip(package)
    names = ("trl", "accelerate", "lightning", "ignite", "deepspeed")
    table = survey(
        tmp_path,
        "--model llama --ranks 2 --scenario ragged --scenario short_window "
        + " ".join(f"--framework {name}" for name in names),
    )
    table = table[table.status != "not installed"]
    assert list(table.verdict == "pass") == list(table.framework == "trl")
    assert set(table[table.verdict == "fail"].workaround_verdict) == {"pass"}
    short = table[table.scenario == "short_window"].set_index("framework")
    assert short.grad_error["lightning"] == pytest.approx(0.5, abs=1e-5)
    assert short.rows_carried["ignite"] == 8


def test_resume_takes_up_the_cells_that_are_left(tmp_path):
    pytest.importorskip("accelerate")
    whole = survey(tmp_path, "--framework accelerate --model vit --ranks 1")
    results = tmp_path / "out" / store.FILE_NAME
    results.write_bytes(b"".join(results.read_bytes().splitlines(keepends=True)[:4])[:-9])
    assert accum_bench(tmp_path, "survey --resume --out out").returncode == 0
    assert pd.read_csv(tmp_path / "out/summary.csv").equals(whole)
    assert results.read_bytes().count(b'"scenario":"equal"') == 1
