"""The docs' shell examples, as bash reads them, in a folder with the files that they name.

Each command reads its options and its input for real. One that would train for minutes is stopped
where it starts its first child: the tests of each command take it on from there.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

from accum_bench import cli
from accum_bench.process import nodes, supervisor
from tests import ROOT
from tests.support.pretrained import save_tokenizer, tiny_model
from tests.test_docs import blocks

RECORDER = """
record() { printf '%s\\0' "$@"; echo; }
accum-bench() { record accum-bench "$@"; }
nox() { record nox "$@"; }
pip() { record pip "$@"; }
srun() { "$@"; }
scontrol() { echo 127.0.0.1; }
SLURM_NNODES=2 SLURM_JOB_ID=7 SLURM_JOB_NODELIST=first
"""
HUB_NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
HUB_NAMES += ["sentence-transformers/all-MiniLM-L6-v2"]
PYPROJECT = (ROOT / "pyproject.toml").read_text("utf-8")
STORED = {"results/main": "cpu", "results/branch": "cpu", "baseline": "survey", "now": "survey"}


class Launched(BaseException):
    pass


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples/finetune.py", folder)
    (folder / "train.py").write_text("from accum_impls import token_normalized as accumulate\n")
    rows = pd.DataFrame({"prompt": ["a b", "b"] * 40, "completion": ["b", "a a b"] * 40})
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_json(folder / "rows.jsonl", orient="records", lines=True)
    reviews = pd.DataFrame(
        {"text": ["a " * n for n in range(1, 81)], "label": ["bad", "good"] * 40}
    )
    reviews.to_csv(folder / "reviews.csv", index=False)
    (folder / "ultrachat/data").mkdir(parents=True)
    rows.to_parquet(folder / "ultrachat/data/test_sft-00000-of-00001.parquet")
    for name in HUB_NAMES:
        tiny_model("llama", max_position_embeddings=512).save_pretrained(folder / name)
        save_tokenizer(folder / name)
    return folder


@pytest.fixture
def here(project, tmp_path, monkeypatch):
    def launch(*_, **__):
        raise Launched

    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(supervisor.Child, "__init__", launch)
    monkeypatch.setattr(nodes, "_listen", launch)


def commands_in(example):
    done = subprocess.run(["bash", "-euc", RECORDER + example], capture_output=True, check=True)
    return [os.fsdecode(line).split("\0")[:-1] for line in done.stdout.splitlines()]


def run_by_nox(arguments):
    """The commands of that session, with its installing left out."""
    _, name, *rest = arguments
    commands = []
    session = SimpleNamespace(
        name=name,
        posargs=rest[1:],
        env={},
        install=lambda *_: None,
        run_install=lambda *_, **__: None,
        run=lambda *command, **_: commands.append(list(command)),
    )
    getattr(pytest.importorskip("noxfile"), name)(session)
    os.makedirs(".nox/old-trainer/bin", exist_ok=True)
    with open(".nox/old-trainer/bin/python", "w", opener=lambda *a: os.open(*a, 0o755)) as file:
        file.write(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    return commands


def run(command, monkeypatch):
    if command[0] == "pip":
        extras = re.findall(r"\[(\w+)\]", command[-1])
        return [each for each in extras if f"\n{each} = [" not in PYPROJECT]
    if command[0] == "nox":
        (inner,) = run_by_nox(command[1:])
        return run(inner, monkeypatch)
    if command[0] == "pytest":
        one_file = ["--collect-only", "tests/impls/strategies/test_properties.py"]
        done = subprocess.run([sys.executable, "-m", *command, *one_file], cwd=ROOT, timeout=120)
        return done.returncode
    for folder in STORED.keys() & set(command) if command[1] == "compare" else ():
        shutil.copytree(ROOT / "reports" / STORED[folder], folder, dirs_exist_ok=True)
    if "--resume" in command and (status := run([*command[:2], *command[3:]], monkeypatch)):
        return status
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises((SystemExit, Launched)) as ended:
        cli.main()
    return getattr(ended.value, "code", 0)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("example", blocks("sh"))
def test_a_shell_example(example, monkeypatch):
    for package in ("lightning", "trl"):
        pytest.importorskip(package)
    statuses = [(shlex.join(each), run(each, monkeypatch)) for each in commands_in(example)]
    assert statuses
    assert [each for each in statuses if each[1]] == []
