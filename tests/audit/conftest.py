import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from accum_bench.audit import auditing
from accum_bench.audit.request import Request
from accum_bench.audit.running import Runner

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
        words = [each for each in self.request.command_for(split) if each != self.fault]
        key = (*words, *options.values())
        if key not in self.references:
            self.references[key] = super().run(split, **options)
        return self.references[key]


@pytest.fixture(scope="session")
def _references():
    return {}


@pytest.fixture
def audit(tmp_path, monkeypatch, request):
    """Audits one of the scripts in an empty folder, which has to be empty afterwards."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(script, words="", *, fault="", micro_batch=4, **options):
        launcher = [*TORCHRUN, "--nproc-per-node={ranks}"] if "ranks" in options else []
        command = [sys.executable, *launcher, str(SCRIPTS / f"{script}.py")]
        command += ["{micro_batch}", "{accum_steps}", *words.split(), *fault.split()]
        asked = Request(command, 16, micro_batch, timeout=200, **options)
        references = request.getfixturevalue("_references")
        runner = SharingRunner(
            asked, Path(tempfile.mkdtemp(dir=tmp_path)), print, references=references, fault=fault
        )
        conclusion = auditing.audit(runner)
        assert list(work.iterdir()) == []
        return conclusion

    return run
