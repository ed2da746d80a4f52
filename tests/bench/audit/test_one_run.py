"""An audit without placeholders. What it finds is tested with `watch`, which shares its code."""

import json
import shutil
import subprocess
import sys

import pytest

from accum_bench.audit import one_run
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner
from accum_bench.errors import InputError
from accum_impls.verify import Verdict
from tests import ROOT
from tests.bench.audit.conftest import SCRIPTS, TORCHRUN

pytestmark = pytest.mark.timeout(200)


@pytest.fixture
def once(work, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*words, **options):
        asked = AuditOptions([sys.executable, *map(str, words)], 0, 0, **options)
        return one_run.audit(Runner(asked, tmp_path / "runs", print))

    return run


def test_the_command_fails_the_example_and_keeps_its_writes(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    command = [sys.executable, "-m", "accum_bench", "audit", "--json", "answer.json", "--"]
    command += [sys.executable, ROOT / "examples/train_faulty.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=190)
    assert (done.returncode, done.stdout[:21]) == (1, "FAIL (mean_of_means):"), done.stderr
    answer = json.loads((tmp_path / "answer.json").read_text())
    added = {"steps", "not_exercised", "turned_off", "guard", "warnings"}
    assert answer.keys() == Verdict("pass").as_json().keys() | added
    assert [each["count"] for each in answer["weights"]] == [133, 153, 106, 116]
    assert (answer["steps"][0]["accumulated_rows"], answer["error"] > 0.05) == (16, True)
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_it_goes_on_to_a_short_last_window(once):
    verdict = once(SCRIPTS / "epochs.py", 1, 15, "fixed_k", "slow").verdict
    assert (verdict.cause, verdict.explanation[:10]) == ("short_window", "At step 4:")


def test_what_it_cannot_tell_on_two_ranks_gets_the_command_for_two_runs(once, work):
    script = (SCRIPTS / "ranks.py").read_text().replace("/ total)", "/ 1000)")
    (work / "train.py").write_text(
        script.replace("optimizer =", "torch.compile(model)\noptimizer =")
    )
    shutil.copy(SCRIPTS / "common.py", work)
    answer = once(*TORCHRUN, "--nproc-per-node=2", "train.py", 4, 2, steps=2)
    assert answer.verdict.verdict == "inconclusive"
    assert [(each["ranks"], each["accumulated_rows"]) for each in answer.steps] == [(2, 16)] * 2
    assert "accum-bench audit --batch 16 --micro-batch 4 --ranks 2 -- " in answer.verdict.fix
    assert "--nproc-per-node={ranks} train.py 4 2 --bs {micro_batch}" in answer.verdict.fix
    assert answer.turned_off == ["torch.compile", "experiment trackers"]


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["{micro_batch}"], {}, "needs --batch and --micro-batch"),
        ([], {"ranks": 2}, "--ranks is for two runs"),
        ([], {"reference_micro_batch": 2}, "--reference-micro-batch is for two runs"),
        ([], {"batch": 16}, "both --batch and --micro-batch"),
        ([], {"steps": 0}, "--steps has to be at least 1"),
    ],
)
def test_half_of_the_form_with_two_runs_is_refused(words, options, message):
    with pytest.raises(InputError, match=message):
        AuditOptions(
            [sys.executable, *words], **{"batch": 0, "micro_batch": 0} | options
        ).require_valid()
