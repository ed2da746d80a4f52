"""accum-bench verify as a user calls it."""

import json
import shlex
import subprocess
import sys

import pytest

from accum_bench.errors import InputError
from accum_bench.verify.runner import load_strategy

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
