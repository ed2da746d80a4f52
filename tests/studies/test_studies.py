import os
import shutil
import subprocess
import sys

import pytest

from accum_bench.report.own_files import PAGES
from studies import audit_cost, bf16_sums, false_alarms, make_exact_cost, one_run, overheads
from studies.calibration import page as calibration
from studies.harness import write_page
from tests import ROOT

STORED = {
    "audit": audit_cost,
    "bf16-sums": bf16_sums,
    "calibration": calibration,
    "false-alarms-8": false_alarms,
    "make-exact": make_exact_cost,
    "one-run": one_run,
    "overheads": overheads,
}


def study(*arguments):
    command = [sys.executable, "-m", "studies", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)


@pytest.mark.parametrize("name", STORED)
def test_a_stored_study_gives_its_pages(tmp_path, name):
    stored, drawn = ROOT / "reports/studies" / name, shutil.ignore_patterns(*PAGES, "*.png", ".*")
    write_page(shutil.copytree(stored, tmp_path / name, ignore=drawn), STORED[name].draw)
    assert (tmp_path / name / "README.md").read_bytes() == (stored / "README.md").read_bytes()


def test_a_study_spares_the_users_page(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    done = study("audit_cost", "1M", "--out", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"README.md": "mine"}


def test_a_short_calibration_runs_and_does_not_claim_the_full_target(tmp_path):
    done = study("calibrate", "--cases", "100", "--trials-only", "--out", tmp_path)
    assert done.returncode == 1, done.stderr
    assert "MISSED no false alarm in 10,000 correct cases: 0 of 108" in done.stdout
    assert "met    every specimen caught" in done.stdout
