"""Runs a script that never steps under one guard."""

import os
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from accum_bench.audit.guard.sandbox import Sandbox
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner, ScriptError


def probed(guard, code, *words, timeout=100, prefix=()):
    """The error that ends it. Its runs lie beside the working directory."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *words]
    request = AuditOptions(command, 4, 2, timeout=timeout)
    folder = Path(tempfile.mkdtemp(prefix="runs", dir=".."))
    runner = Runner(request, folder.resolve(), print, Sandbox([guard]))
    with pytest.raises(ScriptError) as caught:
        runner.run(request.reference)
    caught.value.runner = runner
    return caught.value


def ran(guard, code, *words, **options):
    error = probed(
        guard,
        f"import os, shutil\nfrom pathlib import Path\n{textwrap.dedent(code)}",
        *words,
        **options,
    )
    assert "never made an optimizer step" in str(error), error.log
    return error


def contents(folder):
    """The change time moves with any write, chmod, link or rename."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent), *(Path(parent, name) for name in (*folders, *files))):
            status = path.lstat()
            content = path.is_file() and path.read_bytes()
            found[str(path)] = (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, content)
    return found
