"""The overlay on mounts of the kinds that containers and clusters have."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from accum_bench.audit.guard import landlock
from accum_bench.audit.guard.kinds import LANDLOCK, OVERLAY
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner, ScriptError
from tests.bench.audit.guarded import contents, ran

pytestmark = pytest.mark.timeout(120)
with_overlay = pytest.mark.parametrize("guard", [OVERLAY], indirect=True, ids=["overlay"])

MOUNTS = """
mkdir -p 'a b,c:d' ../lower/tmp ../upper ../state ../docker fixed
mount --bind out 'a b,c:d'; mount --bind out fixed; mount -o remount,bind,ro fixed
mount -t tmpfs none ../lower/tmp; echo -n mine >../lower/tmp/kept
touch single; mount --bind out/kept single
mount -t overlay -o lowerdir=../lower,upperdir=../upper,workdir=../state,userxattr none ../docker
"""
WRITES = """
for name in ("kept", "single", "a b,c:d/kept", "../lower/tmp/kept"):
    assert os.system(f"echo -n + >>'{name}'") == 0 and open(name).read() == "mine+", name
assert not os.access("fixed/kept", os.W_OK)
os.rename("../lower/tmp/kept", "moved")
"""
AUDIT = """
import os, pathlib, sys
from accum_bench.audit.guard.kinds import OVERLAY
from tests.bench.audit.guarded import contents, ran
here = pathlib.Path.cwd()
before = contents(here), contents(here.parent / "lower")
os.chdir(sys.argv[2])
ran(OVERLAY, f"os.chdir({str(here)!r})" + sys.argv[1])
assert (contents(here), contents(here.parent / "lower")) == before
"""


@with_overlay
@pytest.mark.parametrize("beside_scratch", [".", "../docker/tmp"])
@pytest.mark.parametrize("as_user", ["", "unshare --map-user=1000 --map-group=1000"])
def test_every_mount_is_guarded(guard, work, beside_scratch, as_user):
    if subprocess.run(["unshare", "-Urm", "unshare", "--map-user=1000", "true"]).returncode:
        pytest.skip("unshare cannot make the user namespaces for this test's own mounts")
    shell = ["unshare", "-Urm", "sh", "-ec", f'{MOUNTS}exec {as_user} "$@"', "sh"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [*shell, sys.executable, "-c", AUDIT, WRITES, beside_scratch]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@with_overlay
def test_a_socket_outside_still_answers(guard, work):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/a socket")
        server.listen()
        ran(guard, f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")


def test_shared_memory_works_and_the_files_in_it_stay(guard, work):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "kept").write_text("mine")
        before = contents(folder)
        code = "import multiprocessing; multiprocessing.Lock(); multiprocessing.Value('i')\n"
        ran(guard, f"{code}shutil.rmtree({folder!r}); print(1, file=open('/dev/stdout', 'a'))")
        assert contents(folder) == before


@with_overlay
def test_a_crash_that_the_overlay_may_have_caused_gets_a_run_under_landlock(guard, work):
    if not landlock.is_available():
        pytest.skip("the kernel has no Landlock")
    code = "import errno, os; raise OSError(os.strerror(errno.EOVERFLOW))"
    runner = Runner(AuditOptions([sys.executable, "-c", code], 4, 2), work.parent / "runs", print)
    with pytest.raises(ScriptError, match="crashed"):
        runner.run(runner.options.reference)
    assert runner.sandbox.guards == [LANDLOCK]
