"""accum-bench verify as a user calls it, and the calibration."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from accum_bench.errors import InputError
from accum_bench.verify.runner import load_strategy
from studies.calibration.page import write_page
from tests import ROOT

OWN = """
import os


def exact(model, micro_batches, objective):
    print("chatter")
    total = sum(objective.count(batch) for batch in micro_batches) or 1
    for batch in micro_batches:
        (objective.loss(model, batch) / total).backward()


def needs_ddp(model, micro_batches, objective):
    model.no_sync()


def dies(model, micro_batches, objective):
    os._exit(7)


def two_arguments(model, micro_batches):
    pass
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "my loop.py").write_text(OWN)
    (folder / "loop.py").write_text(OWN)
    (folder / "broken.py").write_text("import not_installed\n")
    (folder / "typo.py").write_text("def f(:\n")
    return folder


def verify(folder, *arguments):
    command = [sys.executable, "-m", "accum_bench", "verify", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in done.stdout + done.stderr
    return done


def test_a_pass(folder):
    done = verify(folder, "--strategy", "loop:exact", "--examples", "5", "--json", "out/a.json")
    answer = json.loads((folder / "out/a.json").read_text())
    assert (done.returncode, answer["verdict"], answer["cause"]) == (0, "pass", None)
    assert answer["error"] < 1e-12
    assert done.stdout.startswith("PASS")
    assert not (folder / ".hypothesis").exists()


def test_a_fault_that_needs_two_ranks_and_its_replay(folder):
    done = verify(folder, "--strategy", "my loop.py:exact", "--ranks", "2", "--json", "a.json")
    answer = json.loads((folder / "a.json").read_text())
    assert (done.returncode, answer["cause"]) == (1, "per_rank_denominator")
    again = verify(folder, *shlex.split(done.stdout.rpartition("Replay it: ")[2])[2:])
    assert (again.returncode, "rank 1:" in again.stdout) == (1, True)


def test_a_strategy_that_raises(folder):
    done = verify(folder, "--strategy", "loop.py:needs_ddp")
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs_ddp raised AttributeError" in done.stderr
    assert "(loop.py, line 13). If it needs DDP, add --ranks 2." in done.stderr


def test_a_rank_that_dies(folder):
    done = verify(folder, "--strategy", "loop.py:dies", "--ranks", "2")
    assert (done.returncode, "A rank died" in done.stderr) == (4, True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("token_normalised", "Did you mean 'token_normalized'"),
        ("loop.py", "Name the function too"),
        ("missing.py:f", "there is no file missing.py"),
        ("missing:f", "No module named 'missing'"),
        ("broken.py:f", r"No module named 'not_installed' \(broken.py, line 1\)"),
        ("typo.py:f", "SyntaxError"),
        ("loop.py:exakt", "Did you mean 'exact'"),
        ("loop.py:os", "not callable"),
        ("loop.py:two_arguments", "wrong signature"),
    ],
)
def test_a_strategy_that_cannot_be_loaded(folder, monkeypatch, name, message):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=message):
        load_strategy(name)


def test_a_short_calibration_runs_and_does_not_claim_the_full_target(tmp_path):
    options = ["--cases", "100", "--trials-only", "--out", "out"]
    command = [sys.executable, "-m", "studies.calibration", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 1, done.stderr
    assert "MISSED no false alarm in 10,000 correct cases: 0 of 108" in done.stdout
    assert "met    every specimen caught" in done.stdout


def test_the_stored_calibration_gives_its_page(tmp_path):
    stored = ROOT / "reports/studies/calibration"
    shutil.copytree(stored, tmp_path / "copy", ignore=shutil.ignore_patterns("README.md"))
    write_page(tmp_path / "copy")
    assert (tmp_path / "copy/README.md").read_bytes() == (stored / "README.md").read_bytes()
