"""What scripts write, under each guard. Most of these scripts never import torch."""

import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from accum_bench.audit.guard import launch
from accum_bench.audit.guard.kinds import LANDLOCK, OVERLAY, PROBE
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner, ScriptError
from accum_bench.errors import InputError
from tests.bench.audit.guarded import contents, probed, ran

pytestmark = pytest.mark.timeout(120)

WRITERS = {
    "open": "open('kept', 'w').write('new'); assert open('kept').read() == 'new'",
    "append": "open('kept', 'a').write('+'); assert open('kept').read() == 'mine+'",
    "update": "open('kept', 'r+b').write(b'M'); assert open('kept').read() == 'Mine'",
    "name": "assert open('kept', 'w').name == 'kept'",
    "pathlib": "Path('out/kept').write_text('new'); Path('kept').touch()",
    "descriptor": "os.write(os.open('kept', os.O_WRONLY | os.O_TRUNC), b'new')",
    "opener": "open('kept', 'w', opener=os.open).write('new')",
    "logging": "import logging; logging.basicConfig(filename='kept'); logging.error('new')",
    "through a link": "open('link', 'w').write('new')",
    "remove": "os.remove('kept'); open('kept', 'x').write('new')",
    "rmtree": "shutil.rmtree('out'); os.makedirs('out'); Path('out/kept').write_text('new')",
    "gone": "os.remove('kept'); assert not Path('kept').exists() and 'kept' not in os.listdir()",
    "wiped": "shutil.rmtree('out'); os.mkdir('out'); assert not list(Path('out').glob('*'))",
    "replace": "Path('tmp').write_text('new'); os.replace('tmp', 'kept')",
    "rotate": "os.rename('kept', 'kept.1'); assert open('kept.1').read() == 'mine'",
    "move a folder": "shutil.move('out', 'old'); os.mkdir('out')",
    "copy": "Path('tmp').write_text('new'); shutil.copy2('tmp', 'kept')",
    "hard link": "os.link('kept', 'other'); open('other', 'w').write('new')",
    "latest": "os.remove('link'); os.symlink('out', 'link')",
    "truncate": "os.truncate('kept', 0); os.chmod('kept', 0)",
    "new folder": "os.makedirs('a/b'); Path('a/b/c').touch(); os.rename('a', 'out/d')",
    "temporary": "import tempfile; tempfile.NamedTemporaryFile(dir='.', delete=False)",
    "temporary, moved": "import tempfile; os.replace(tempfile.mkstemp()[1], 'kept')",
    "raw": "import io; io.FileIO('kept', 'w').write(b'new'); assert open('kept').read() == 'new'",
    "module": "import sys; os.mkdir('code'); Path('code/made.py').write_text('a = 1')\n"
    "sys.path.append('code'); import made",
    "child": "import subprocess, sys; os.mkdir('new'); os.remove('kept')\n"
    'code = \'import os; os.rename("../out", "../kept")\'\n'
    "subprocess.run([sys.executable, '-c', code], cwd='new', check=True)\n"
    "assert os.listdir('kept') == ['kept']",
}
NATIVE = """
import sqlite3, numpy, pyarrow, tokenizers, torch
from pyarrow import csv, dataset, feather, fs, parquet
from safetensors.torch import load_file, save_file
table = pyarrow.table({"a": [1]})
os.mkdir("folder")
for path in ("kept", "new", "folder/new"):
    torch.save(torch.ones(1), path); assert torch.load(path, mmap=True) == 1
    save_file({"a": torch.ones(1)}, path); assert load_file(path)["a"] == 1
    numpy.savetxt(path, [1]); assert numpy.loadtxt(path) == 1
    torch.jit.trace(torch.nn.Tanh(), torch.ones(1)).save(path); torch.jit.load(path)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(path); tokenizers.Tokenizer.from_file(path)
    parquet.write_table(table, path); assert parquet.read_table(path) == table
    feather.write_feather(table, path); assert feather.read_table(path) == table
    csv.write_csv(table, path); assert csv.read_csv(path) == table
    with pyarrow.OSFile(path, "wb") as file, pyarrow.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    assert pyarrow.ipc.open_file(pyarrow.memory_map(path)).read_all() == table
    fs.LocalFileSystem().open_output_stream(path).close(); assert os.path.getsize(path) == 0
dataset.write_dataset(table, "out", format="parquet", existing_data_behavior="delete_matching")
assert os.listdir("out") == ["part-0.parquet"] and parquet.read_table("out") == table
for name, rows in (("runs.db", 2), ("file:runs.db?mode=rw", 3), ("new.db", 1)):
    with sqlite3.connect(name, uri=True) as base:
        base.executescript("create table if not exists runs (a); insert into runs values (1)")
        assert len(base.execute("select * from runs").fetchall()) == rows
"""
UNREDIRECTED = {
    "shell": "subprocess.run('echo new >kept && rm -r out && touch new', shell=True, check=True)",
    "isolated": "subprocess.run([sys.executable, '-Ic', 'open(\"kept\", \"w\")'], check=True)",
    "attach": "sqlite3.connect('').executescript('attach \"new\" as b; create table b.runs (a)')",
}
C_WRITER = "import ctypes; print(ctypes.CDLL(None).creat(b'kept', 0o600) >= 0)"


def test_the_script_runs_on_and_the_files_stay_as_they_were(guard, work):
    """The writers share a process, and each has a copy of the folder."""
    code = ""
    for name, writer in WRITERS.items():
        shutil.copytree(work, work.parent / "copies" / name, symlinks=True)
        code += f"os.chdir({str(work.parent / 'copies' / name)!r}); print({name!r})\n{writer}\n"
    before = contents(work.parent / "copies")
    ran(guard, code)
    assert contents(work.parent / "copies") == before


def test_native_libraries_read_back_what_they_wrote(guard, work):
    with closing(sqlite3.connect("runs.db")) as base:
        base.executescript("create table runs (a); insert into runs values (1)")
    before = contents(work)
    ran(guard, NATIVE)
    assert contents(work) == before


@pytest.mark.parametrize("writer", UNREDIRECTED)
def test_other_writers_run_in_an_overlay_and_are_otherwise_told_why_not(guard, work, writer):
    before = contents(work)
    error = probed(guard, f"import sqlite3, subprocess, sys; {UNREDIRECTED[writer]}")
    said = "never made" if guard is OVERLAY else guard.advice
    if guard is LANDLOCK and writer != "attach":
        said = "guard denied a write"
    assert said in str(error), error.log
    assert contents(work) == before


def test_unknown_native_code_is_stopped_by_the_kernel_or_warned_about(guard, work):
    error = ran(guard, C_WRITER)
    assert error.log == str(guard is not LANDLOCK)
    warned = [each.rpartition(": ")[2] for each in error.runner.sandbox.warnings()]
    assert (Path("kept").read_text(), warned) == (
        ("", ["kept, link."]) if guard is PROBE else ("mine", [])
    )


def test_without_the_kernel_only_python_is_started(work):
    with pytest.raises(InputError, match="sh is not one"):
        probed(PROBE, "", prefix=["sh", "-c", "rm kept"])
    assert Path("kept").exists()
    ran(PROBE, "import platform; platform.processor()", prefix=["env", "A=1"])


def test_each_run_starts_from_the_real_files(guard, work):
    runner = ran(guard, "os.remove('kept'); os.mkdir('new')").runner
    with pytest.raises(ScriptError, match="never made"):
        runner.run(runner.options.accumulated)


def test_what_another_job_writes_meanwhile_survives(guard, work):
    def other_job():
        while not list(work.parent.glob("runs*/0/marks/written")):
            time.sleep(0.02)
        Path("step-1").mkdir()
        for name in ("step-1/model", "kept"):
            Path(name).write_text("theirs")
        next(work.parent.glob("runs*/0/marks")).joinpath("theirs").touch()

    code = """
    import time
    marks = Path(os.environ["ACCUM_BENCH_PROBE"], "marks")
    os.mkdir("step-1"); Path("step-1/model").write_text("ours"); os.remove("kept")
    (marks / "written").touch()
    while not (marks / "theirs").exists():
        time.sleep(0.02)
    shutil.rmtree("step-1")
    """
    threading.Thread(target=other_job, daemon=True).start()
    ran(guard, code)
    assert [Path(name).read_text() for name in ("step-1/model", "kept")] == ["theirs"] * 2


def test_a_guard_that_lets_the_canary_through_never_starts_the_command(work, monkeypatch):
    broken = "from accum_bench.audit.guard import launch, landlock, overlay\n"
    broken += "overlay.enter = landlock.enter = lambda *_: None; launch.main()"
    monkeypatch.setattr(launch, "_START", f"import sys; sys.path.append(sys.argv.pop(1))\n{broken}")
    said = []
    runner = Runner(AuditOptions(["rm", "kept"], 4, 2), work.parent / "runs", said.append)
    with pytest.raises(InputError, match="neither an overlay nor Landlock"):
        runner.run(runner.options.reference)
    assert sum("a trial write got past it" in each for each in said) == 2
    assert Path("kept").exists()


def test_trackers_and_uploads_are_off(work, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    Path("wandb.py").write_text("def init(**options): return options['mode']")
    code = """
    import os, wandb, huggingface_hub as hub
    assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
    assert hub.create_repo("a/b").repo_id == "a/b"  # offline, the real one raises
    hub.HfApi().upload_folder(repo_id="a/b", folder_path=".", run_as_future=True).result()
    """
    ran(PROBE, code)


def test_an_existing_sitecustomize_still_runs(work, monkeypatch):
    Path("out/sitecustomize.py").write_text("import sys; sys.customized = value = 7")
    monkeypatch.setenv("PYTHONPATH", str(work / "out"))
    error = probed(PROBE, "import sys, sitecustomize; print(sys.customized, sitecustomize.value)")
    assert (error.log, "loaded" in error.marks) == ("7 7", True)
