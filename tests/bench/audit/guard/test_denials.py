"""A run in which the guard denied a write says so, also where the script takes no notice."""

import pytest

from accum_bench.audit.guard.kinds import LANDLOCK, PROBE
from accum_bench.audit.runner import ScriptError
from accum_bench.errors import ExitStatus
from tests.bench.audit.guarded import contents, probed, ran

pytestmark = pytest.mark.timeout(120)
with_landlock = pytest.mark.parametrize("guard", [LANDLOCK], indirect=True, ids=["landlock"])

UNNOTICED = {
    "long ago": "os.system('echo new >kept'); print('step\\n' * 10**5)",
    "discarded": "run(['rm', 'kept'], stderr=DEVNULL)",
    "discarded with the output": "run(['rm', 'kept'], stdout=DEVNULL, stderr=STDOUT)",
    "captured": "run('echo new >kept; true', shell=True, capture_output=True, text=True)",
    "isolated": "run([sys.executable, '-Ic', 'open(\"kept\", \"w\")'])",
    "native": "import ctypes; c = ctypes.CDLL(None); c.creat(b'kept', 0); c.perror(b'kept')",
}


@with_landlock
@pytest.mark.parametrize("writer", UNNOTICED)
def test_a_denied_write_ends_the_audit(guard, work, writer):
    before = contents(work)
    error = probed(guard, f"import os, sys; from subprocess import *; {UNNOTICED[writer]}")
    assert error.status == ExitStatus.BAD_INPUT
    assert all(each in str(error) for each in ("guard denied a write", "kept", "no fault of"))
    assert contents(work) == before


@with_landlock
def test_a_script_that_trains_on_after_a_denied_write_gets_no_verdict(guard, audit, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.system('echo 1 >config')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        with pytest.raises(ScriptError, match=r"guard denied a write.*config"):
            audit("plain", steps=1, guards=[guard])


@with_landlock
def test_a_program_that_reports_no_denial_is_named(guard, work):
    code = "import subprocess; os.system('rm kept 2>/dev/null'); subprocess.run(['uname'])"
    (warning,) = ran(guard, code).runner.sandbox.warnings()
    assert warning.startswith("The script ran sh. ")


@with_landlock
def test_pythons_own_error_is_no_denial(guard, work):
    error = ran(guard, "print(PermissionError(13, os.strerror(13)))")
    assert error.runner.sandbox.warnings() == []


def test_a_refusal_that_the_script_catches_is_named(work):
    code = "import contextlib\nwith contextlib.suppress(OSError): os.system('rm kept')"
    (warning,) = ran(PROBE, code).runner.sandbox.warnings()
    assert warning.startswith("The guard refused sh, ")
