"""The guard, and the end of every process. Most of these scripts never import torch."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from accum_bench.audit import files
from accum_bench.audit.request import Request
from accum_bench.audit.running import Runner, ScriptError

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
    "raw": "import io\ntry: io.FileIO('kept', 'w')\nexcept PermissionError: pass",
    "native": "import torch, numpy, tokenizers; from safetensors.torch import save_file\n"
    "for path in ('kept', 'new'):\n"
    "    torch.save(torch.ones(1), path); assert torch.load(path) == 1\n"
    "    save_file({'a': torch.ones(1)}, path); numpy.savetxt(path, [1])\n"
    "    torch.jit.trace(torch.nn.Tanh(), torch.ones(1)).save(path)\n"
    "    tokenizers.Tokenizer(tokenizers.models.BPE()).save(path)",
}
FAMILY = """
import os, subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(100)"]
children = [subprocess.Popen(sleep), subprocess.Popen(["sleep", "100"], start_new_session=True)]
orphan = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True, text=True)
pids = f"{os.getpid()} {children[0].pid} {children[1].pid} {orphan.strip()}"
os.system(f"echo {pids} >../p; mv ../p ../pids")
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work/out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for name in ("kept", "out/kept"):
        Path(name).write_text("mine")
    Path("link").symlink_to("kept")
    return Path.cwd()


def contents(folder):
    return {
        str(path): (
            path.lstat().st_mode,
            path.is_file() and (path.read_bytes(), path.lstat().st_mtime_ns),
        )
        for path in folder.rglob("*")
    }


def probed(work, code, timeout=100):
    """The error that ends a script which never steps."""
    request = Request([sys.executable, "-c", textwrap.dedent(code)], 4, 2, timeout=timeout)
    with pytest.raises(ScriptError) as caught:
        Runner(request, work.parent / "runs", print).run(request.reference)
    return caught.value


def survivors(work):
    pids = [int(each) for each in (work.parent / "pids").read_text().split()]
    assert len(pids) == 4
    living = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [each.cmdline() for each in living if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("writer", WRITERS)
def test_the_script_runs_on_and_the_files_stay_as_they_were(work, writer):
    before = contents(work)
    error = probed(work, f"import os, shutil\nfrom pathlib import Path\n{WRITERS[writer]}")
    assert "never made an optimizer step" in str(error), error.log
    assert contents(work) == before


def test_what_gets_past_the_guard_is_warned_about_and_not_deleted(work):
    snapshot = files.Snapshot.take(files.roots_of(["python"]), [])
    probed(work, "import os; os.mkdir('new'); os.system('echo >>kept; mv out/kept new')")
    assert Path("new/kept").read_text() == "mine"
    assert [each.rpartition(": ")[2] for each in snapshot.warnings()] == [
        "kept, link.",
        "out/kept.",
        "new/kept.",
    ]


def test_trackers_and_uploads_are_off(work, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    Path("wandb.py").write_text("def init(**options): return options['mode']")
    code = """
    import os, wandb, huggingface_hub as hub
    assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
    assert hub.create_repo("a/b").repo_id == "a/b"  # offline, the real one raises
    hub.HfApi().upload_folder(repo_id="a/b", folder_path=".", run_as_future=True).result()
    """
    error = probed(work, code)
    assert "never made an optimizer step" in str(error), error.log


def test_an_existing_sitecustomize_still_runs(work, monkeypatch):
    Path("out/sitecustomize.py").write_text("import sys; sys.customized = value = 7")
    monkeypatch.setenv("PYTHONPATH", str(work / "out"))
    error = probed(work, "import sys, sitecustomize; print(sys.customized, sitecustomize.value)")
    assert (error.log, "loaded" in error.marks) == ("7 7", True)


@pytest.mark.parametrize("ending", ["", "time.sleep(100)"])
def test_no_child_survives_an_exit_or_a_timeout(work, ending):
    error = probed(work, FAMILY + ending, timeout=3 if ending else 100)
    assert ("timed out" in str(error)) == bool(ending)
    assert survivors(work) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_survives_the_auditor(work, stop):
    command = [sys.executable, "-m", "accum_bench", "audit", "--batch=4", "--micro-batch=2", "--"]
    command += [sys.executable, "-c", FAMILY + "time.sleep(100)", "{micro_batch}{accum_steps}"]
    variables = os.environ | {"TMPDIR": str(work.parent)}
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "env": variables}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as auditor:
        while not (work.parent / "pids").exists():
            assert auditor.poll() is None
            time.sleep(0.1)
        auditor.send_signal(stop)
        assert "Traceback" not in auditor.communicate()[1]
    assert auditor.returncode == (-9 if stop == signal.SIGKILL else 130)
    while stop == signal.SIGKILL and survivors(work):
        time.sleep(0.2)
    assert survivors(work) == []
