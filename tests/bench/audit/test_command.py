"""The command as a user meets it."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from accum_bench.audit import procedure
from accum_bench.audit.command import audit_script
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import CrashError, Runner
from accum_bench.errors import InputError
from tests import ROOT

pytestmark = pytest.mark.timeout(200)

SPLIT = ["{micro_batch}", "{accum_steps}"]


def without_figures(text):
    return re.sub(r"\s+", " ", re.sub(r"\d[\d.]*(e-\d+|%)?", "N", text)).strip()


@pytest.mark.parametrize(("name", "status"), [("faulty", 1), ("mended", 0)])
def test_the_examples_give_what_the_docs_show(tmp_path, name, status):
    (tmp_path / "model.pt").write_text("mine")
    command = [sys.executable, "-m", "accum_bench", "audit", "--batch", "16", "--micro-batch", "4"]
    command += ["--json", "a b/answer.json", "--", sys.executable]
    command += [ROOT / f"examples/train_{name}.py", "--bs", "{micro_batch}", "--ga={accum_steps}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=190)
    assert done.returncode == status, done.stderr
    shown = done.stdout if "Guard: overlay" in done.stdout else done.stdout.partition("Guard:")[0]
    assert without_figures(shown) in without_figures((ROOT / "docs/audit.md").read_text("utf-8"))
    answer = json.loads((tmp_path / "a b/answer.json").read_text())
    assert f"Guard: {answer['guard']}." in done.stdout
    assert answer["cause"] == ("mean_of_means" if status else None)
    assert answer["error"] > 0.05 if status else answer["error"] < 1e-6
    assert [step["accumulated_rows"] for step in answer["steps"]][:3] == [16] * 3
    assert (tmp_path / "model.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("python t.py {micro_batch}", {}, "lacks the placeholder {accum_steps}"),
        ("python t.py {accum_steps}", {}, "lacks the placeholder {micro_batch}"),
        ("python {micro_batch} {accum_steps}", {"ranks": 2}, "lacks the placeholder {ranks}"),
        ("python {micro_batch} {accum_steps} {ranks}", {}, "needs --ranks"),
        ("python {micro_batch} {accum_steps}", {"micro_batch": 5}, "does not divide"),
        ("python {micro_batch} {accum_steps} {ranks}", {"ranks": 3}, "multiple of 12"),
        ("python {micro_batch} {accum_steps}", {"reference_micro_batch": 6}, "does not divide"),
        ("python {micro_batch} {accum_steps}", {"micro_batch": 16}, "would be the same"),
        ("python {micro_batch} {accum_steps}", {"steps": 0}, "--steps has to be at least 1"),
        ("python -u -I t.py {micro_batch} {accum_steps}", {}, "never loads the probe"),
        ("train.py {micro_batch} {accum_steps}", {}, "python train.py"),
        ("'python t.py {micro_batch} {accum_steps}'", {}, "No shell"),
        ("", {}, "after --"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(command, options, message):
    words = [sys.executable if each == "python" else each for each in shlex.split(command)]
    with pytest.raises(InputError, match=re.escape(message)):
        AuditOptions(words, 16, **{"micro_batch": 4} | options).require_valid()


@pytest.mark.parametrize(
    ("error", "batch", "runs"),
    [("CUDA out of memory", 16, 1), ("CUDA out of memory", 1, 2), ("no kernel for fp32", 16, 2)],
)
def test_a_run_in_16_bits_is_tried_only_where_fewer_rows_cannot_help(tmp_path, error, batch, runs):
    code = f"from _accum_probe.settings import mark; mark('off-autocast'); raise OSError({error!r})"
    said, request = (
        [],
        AuditOptions([sys.executable, "-c", code], 16, 4, reference_micro_batch=batch),
    )
    with pytest.raises(CrashError) as caught:
        procedure.audit(Runner(request, tmp_path, said.append))
    assert sum(each.startswith("reference") for each in said) == runs
    assert ("--reference-micro-batch a value under 16" in str(caught.value)) == (runs == 1)


@pytest.mark.parametrize(
    ("prefix", "code", "status", "message"),
    [
        ([], "1 / 0", 4, "crashed before its first optimizer step"),
        ([], "import os; os.kill(os.getpid(), 9)", 4, "--reference-micro-batch"),
        ([], "pass", 2, "never made an optimizer step"),
        (["env", "-u", "PYTHONPATH"], "pass", 2, "never loaded the probe"),
    ],
)
def test_a_script_that_gives_nothing_is_told_why(
    tmp_path, monkeypatch, capsys, prefix, code, status, message
):
    monkeypatch.chdir(tmp_path)
    script = f"import sys; print('its last words:', sys.argv[1:]); {code}"
    command = [*prefix, sys.executable, "-c", script, *SPLIT, '{"a": 1}; $(touch made) *']
    assert audit_script(AuditOptions(command, 16, 4), None) == status
    shown = capsys.readouterr().err
    assert message in shown
    assert """its last words: ['16', '1', '{"a": 1}; $(touch made) *']""" in shown
    assert list(tmp_path.iterdir()) == []
