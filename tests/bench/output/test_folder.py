"""An output folder is never shared or overwritten, and survives a full disk."""

import resource
import subprocess
import sys
from contextlib import nullcontext

import pytest

from accum_bench.errors import InputError
from accum_bench.output.folder import Output, with_stored_options
from accum_bench.results import store
from accum_bench.results.schema import Notice
from tests.support.results import entry, write_results


def test_two_runs_in_one_second_get_two_folders():
    assert len({Output.chosen(None, False).folder for _ in range(3)}) > 1


def test_a_folder_in_use_cannot_be_resumed(tmp_path):
    write_results(tmp_path, [entry("tuned")])
    code = (
        "import sys, pathlib, accum_bench.results.store as s; s.reopen(pathlib.Path(sys.argv[1]))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "Another run is still writing" in done.stderr


def test_another_run_is_not_joined(tmp_path):
    header = store.load(write_results(tmp_path, [entry("tuned")])).header
    before = (tmp_path / store.FILE_NAME).read_bytes()
    with pytest.raises(InputError, match="differ in their steps"):
        Output(tmp_path, resume=True).begin(header.model_copy(update={"steps": 9}))
    with pytest.raises(InputError, match="--resume"):
        Output(tmp_path).begin(header)
    assert (tmp_path / store.FILE_NAME).read_bytes() == before


def test_resume_alone_stands_for_the_stored_options(tmp_path):
    out = str(write_results(tmp_path, [entry("tuned")], "a.csv"))
    stored = ["run", "--data", "a.csv", "--resume", "--out", out]
    assert with_stored_options(["run", "--resume", f"--out={out}"]) == stored
    own = ["run", "--resume", "--out", out, "--steps", "2"]
    assert with_stored_options(own) == own


def test_a_write_that_fails_halfway_loses_nothing(tmp_path, capsys):
    before = store.load(write_results(tmp_path, [entry("tuned")]))
    output, note = Output(tmp_path, resume=True), Notice(workload="", message="a" * 99)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (tmp_path / store.FILE_NAME).stat().st_size + 20
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = output.fill(lambda: store.append(tmp_path, note), nullcontext())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, store.load(tmp_path)) == (4, before)
    assert "--resume" in capsys.readouterr().err
    output.begin(before.header)
    store.append(tmp_path, note)
    assert store.load(tmp_path).records[-1] == note
