"""Generated file calls change nothing, and the script sees what it would have seen unguarded."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bench.audit.conftest import SCRIPTS
from tests.bench.audit.guarded import contents, ran
from tests.bench.audit.scripts.file_calls import CALLS

pytestmark = pytest.mark.timeout(300)

SCRIPT = SCRIPTS / "file_calls.py"
FILES = ["kept", "out/kept", "out/step/kept"]
LINKS = {"link": "kept", "latest": "out/step", "out/up": "../kept", "broken": "new"}
NAMES = [*FILES, *LINKS, "out", "out/step", "empty", "new", "new/kept", "new/step", "out/new"]
NAMES += ["latest/kept", "latest/../kept", "empty/new", "out/", "new/"]
paths = st.sampled_from(NAMES)
calls = st.tuples(st.sampled_from([*CALLS, "replace", "replace", "mkdir"]), paths, paths)


@pytest.fixture(scope="module")
def cases():
    """All are drawn first, since one process for each would be slow."""
    drawn = []

    @given(st.lists(calls, min_size=12, max_size=25))
    @settings(max_examples=3 * settings.default.max_examples)
    def draw(case):
        drawn.append(case)

    draw()
    return drawn


def plant(top, count):
    for number in range(count):
        folder = top / str(number) / "case"  # a link that is moved can lead one folder up
        for name in ("out/step", "empty"):
            (folder / name).mkdir(parents=True)
        for name in FILES:
            (folder / name).write_text(f"my {name}")
        for name, target in LINKS.items():
            (folder / name).symlink_to(target)


@pytest.fixture(scope="module")
def unguarded(cases, tmp_path_factory):
    top = tmp_path_factory.mktemp("unguarded")
    plant(top, len(cases))
    (top / "cases").write_text(json.dumps(cases))
    subprocess.run([sys.executable, SCRIPT, "cases", top / "seen"], cwd=top, check=True)
    return top


def test_the_tree_stays_and_the_script_cannot_tell(guard, work, cases, unguarded):
    plant(work, len(cases))
    before = contents(work)
    code = f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    error = ran(guard, code, os.fspath(unguarded / "cases"), "RUN/records/seen")
    assert contents(work) == before
    seen = json.loads((error.runner.folder / "0/records/seen").read_text())
    expected = json.loads((unguarded / "seen").read_text())
    for case, (outcomes, tree), (right, right_tree) in zip(cases, seen, expected, strict=True):
        assert list(zip(case, outcomes, strict=True)) == list(zip(case, right, strict=True))
        assert tree == right_tree, case
