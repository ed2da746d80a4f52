"""The end of every process, and what an audit that is stopped leaves."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from accum_bench.audit.guard.kinds import PROBE
from tests.bench.audit.guarded import contents, probed

pytestmark = pytest.mark.timeout(120)

FAMILY = """
import os, subprocess, sys, time
open("kept", "w").write("new"); open("new", "w"); os.remove("out/kept")
sleep = [sys.executable, "-c", "import time; time.sleep(100)"]
children = [subprocess.Popen(sleep), subprocess.Popen(["sleep", "100"], start_new_session=True)]
leave = "from subprocess import *\\n"
leave += "print(Popen(['sleep', '100'], stdout=DEVNULL, start_new_session=True).pid)"
orphan = int(subprocess.check_output([sys.executable, "-c", leave]))
pids = f"{os.getpid()} {children[0].pid} {children[1].pid} {orphan}"
open(os.environ["ACCUM_BENCH_PROBE"] + "/marks/pids " + pids, "w")
"""
AUDITOR = """
import sys
from accum_bench.audit.guard import sandbox
from accum_bench.audit.command import AuditOptions, audit_script
sandbox.GUARDS = [each for each in sandbox.GUARDS if each.name == sys.argv[1]]
command = [sys.executable, "-c", sys.argv[2], "{micro_batch}{accum_steps}"]
sys.exit(audit_script(AuditOptions(command, 4, 2), None))
"""


def started(work):
    return [
        int(pid) for mark in work.parent.glob("*/0/marks/pids *") for pid in mark.name.split()[1:]
    ]


def survivors(pids):
    assert len(pids) == 4
    living = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [each.cmdline() for each in living if each.status() != psutil.STATUS_ZOMBIE]


def stopped(command, work, stop):
    """The audit's exit status, and the script's processes."""
    variables = os.environ | {"TMPDIR": str(work.parent)}
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "env": variables}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as auditor:
        while not (pids := started(work)):
            assert auditor.poll() is None
            time.sleep(0.1)
        auditor.send_signal(stop)
        assert "Traceback" not in auditor.communicate()[1]
    return auditor.returncode, pids


def test_no_child_survives_an_exit(guard, work):
    assert "never made" in str(probed(guard, FAMILY))
    assert survivors(started(work)) == []


def test_no_child_survives_a_timeout(work):
    assert "timed out" in str(probed(PROBE, FAMILY + "time.sleep(100)", timeout=3))
    assert survivors(started(work)) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_audit_leaves_no_process_and_no_scratch_folder(work, stop):
    command = [sys.executable, "-m", "accum_bench", "audit", "--batch=4", "--micro-batch=2", "--"]
    command += [sys.executable, "-c", FAMILY + "time.sleep(100)", "{micro_batch}{accum_steps}"]
    status, pids = stopped(command, work, stop)
    assert (status, survivors(pids)) == (130, [])
    assert list(work.parent.glob("accum-bench-*")) == []


def test_a_killed_audit_leaves_no_process_and_the_files_as_they_were(guard, work):
    before = contents(work)
    command = [sys.executable, "-c", AUDITOR, guard.name, FAMILY + "time.sleep(100)"]
    status, pids = stopped(command, work, signal.SIGKILL)
    while survivors(pids):
        time.sleep(0.2)
    assert (status, contents(work)) == (-9, before)
