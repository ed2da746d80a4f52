import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from accum_bench.audit import procedure
from accum_bench.audit.guard.kinds import GUARDS
from accum_bench.audit.guard.sandbox import Sandbox
from accum_bench.audit.options import AuditOptions
from accum_bench.audit.runner import Runner
from accum_bench.errors import InputError
from tests.bench.audit.guarded import probed

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@dataclass
class SharingRunner(Runner):
    """A fault that does nothing at k = 1 needs no reference run of its own."""

    references: dict | None = None
    fault: str = ""

    def run(self, split, **options):
        if split.title != "reference":
            return super().run(split, **options)
        words = [each for each in self.options.command_for(split) if each not in self.fault.split()]
        key = (self.sandbox.guard, *words, *options.values())
        if key not in self.references:
            self.references[key] = super().run(split, **options)
        return self.references[key]


@pytest.fixture(scope="session")
def _references():
    return {}


@pytest.fixture(scope="session", params=GUARDS, ids=lambda guard: guard.name)
def guard(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("trial"))
        try:
            probed(request.param, "")
        except InputError as error:
            pytest.skip(str(error))
    return request.param


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working directory, with some files of the user's."""
    (tmp_path / "work/out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for name in ("kept", "out/kept"):
        Path(name).write_text("mine")
    Path("link").symlink_to("kept")
    return Path.cwd()


@pytest.fixture
def audit(tmp_path, monkeypatch, request):
    """Audits one of the scripts in an empty folder, which has to be empty afterwards."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(script, words="", *, fault="", micro_batch=4, guards=GUARDS, **options):
        launcher = [*TORCHRUN, "--nproc-per-node={ranks}"] if "ranks" in options else []
        command = [sys.executable, *launcher, str(SCRIPTS / f"{script}.py")]
        command += ["{micro_batch}", "{accum_steps}", *words.split(), *fault.split()]
        asked = AuditOptions(command, 16, micro_batch, timeout=200, **options)
        references = request.getfixturevalue("_references")
        folder, sandbox = Path(tempfile.mkdtemp(dir=tmp_path)), Sandbox(list(guards))
        runner = SharingRunner(asked, folder, print, sandbox, references=references, fault=fault)
        conclusion = procedure.audit(runner)
        assert list(work.iterdir()) == []
        return conclusion

    return run
