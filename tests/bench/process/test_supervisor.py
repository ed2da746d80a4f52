import operator
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from accum_bench.process.failures import failure_in
from accum_bench.process.isolation import Isolation
from accum_bench.process.supervisor import Child
from accum_bench.process.torchrun import Placement, torchrun_command
from tests.support.ports import two_free_ports

pytestmark = pytest.mark.timeout(120)

WATCHED = """
import os, time
from accum_bench.process.parent_watch import exit_with_the_supervisor
exit_with_the_supervisor()
print(os.getpid(), flush=True)
time.sleep(100)
"""
SUPERVISOR = f"""
import os, pathlib, sys, time
from accum_bench.process.supervisor import Child
child = Child([sys.executable, "-c", {WATCHED!r}], os.environ, pathlib.Path(sys.argv[1]))
child.wait_until(lambda: child.output().endswith("\\n"))
print(child.output(), end="", flush=True)
time.sleep(100)
"""


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def shell(tmp_path, script, **options):
    return Child(["sh", "-c", script], os.environ, tmp_path / "log", **options)


def test_an_exit_gives_its_status_and_its_first_error(tmp_path):
    child = shell(tmp_path, "echo 'KeyError: first' >&2; echo 'OSError: second'; exit 7")
    ending = child.wait_until(lambda: False)
    child.close()
    assert (ending, child.status) == ("exited", 7)
    assert child.failure(ending)[:2] == ("crash", "KeyError: first")


@pytest.mark.parametrize("is_users", [False, True])
def test_a_timeout_ends_also_an_orphan_in_another_session(tmp_path, is_users):
    script = "trap '' TERM; (setsid sleep 100 & echo $!); sleep 100"
    child = shell(tmp_path, script, is_users=is_users)
    assert child.wait_until(child.output) is None
    child.allow(0.1)
    ending = child.wait_until(lambda: False)
    child.close()
    assert child.failure(ending)[:2] == ("timeout", "no answer within 0.1 s")
    assert has_ended(int(child.output()))


def test_our_child_ends_with_a_supervisor_that_was_killed_outright(tmp_path):
    command = [sys.executable, "-c", SUPERVISOR, tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as supervisor:
        pid = int(supervisor.stdout.readline())
        supervisor.kill()
    assert has_ended(pid)


def test_so_does_a_torchrun_that_still_waits_for_other_nodes(tmp_path):
    waiting = Placement(
        ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={two_free_ports()}"]
    )
    command = torchrun_command(1, "this", tmp_path, waiting)
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as torchrun:
        try:
            torchrun.stdin.close()
            assert torchrun.wait(30) == -signal.SIGKILL
        finally:
            torchrun.kill()


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "oom"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to", "oom"),
        ("MemoryError", "oom"),
        ("ValueError: the memory bank is empty", "crash"),
    ],
)
def test_a_lack_of_memory_is_told_from_a_crash(log, status):
    assert failure_in(f"Traceback (most recent call last):\n{log}\n").status == status


def test_each_isolated_call_has_its_own_process_and_a_failure_ends_only_that():
    isolation = Isolation("cpu", ["not_installed"], timeout=60)
    try:
        first = isolation.run(os.getpid)
        assert "ZeroDivisionError" in isolation.run(operator.truediv, 1, 0).message
        assert "SIGKILL" in isolation.run(partial(signal.raise_signal, signal.SIGKILL)).message
        assert isolation.run(os.getpid) not in (first, os.getpid())
    finally:
        isolation.close()
