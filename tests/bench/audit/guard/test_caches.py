"""A cache is guarded like any folder, and gains only what its library has downloaded."""

import hashlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from accum_bench.audit.guard.caches import caches
from accum_bench.audit.guard.kinds import PROBE
from tests.bench.audit.guarded import contents, ran

pytestmark = pytest.mark.timeout(120)
COMMIT = "c" * 40


def content_of(name):
    if name != "main.zip":
        return f"the server's {name}".encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("code-main/", "")
        archive.writestr("code-main/hubconf.py", "def net(): pass")
    return buffer.getvalue()


def blob_of(name):
    return hashlib.sha256(content_of(name)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", blob_of(name))
        self.send_header("Content-Length", str(len(content_of(name))))
        self.end_headers()
        return name

    def do_GET(self):
        self.wfile.write(content_of(self.do_HEAD()))

    def log_message(self, *_):
        pass


@pytest.fixture
def disk(work, monkeypatch):
    """The folder of all caches, whose libraries download from a local server."""
    for name in list(os.environ):
        if "CACHE" in name or name.endswith(("_HOME", "_OFFLINE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(work.parent / "home"))
    monkeypatch.setenv("HF_HOME", str(work.parent / "disk"))
    monkeypatch.setenv("TORCH_HOME", str(work.parent / "disk/torch"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield work.parent / "disk"
        server.shutdown()


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def files(folder):
    found = (each for each in folder.rglob("*") if each.is_symlink() or each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in found}


def test_what_the_script_does_to_a_cache_stays_in_the_view(guard, disk, monkeypatch):
    names = ["hub/models--a--b/blobs/0a", "hub/models--a--b/snapshots/c/step-1/model.pt"]
    names += ["datasets/json/default-1a/0.0.0/9f/cache-1.arrow", f"datasets/downloads/{'a' * 64}"]
    names += ["torch/hub/checkpoints/mine.pth", "modules/__init__.py", "assets/datasets/a"]
    names += ["xet/logs/a", f"triton/{'A' * 52}/a", "extensions/fused/build.ninja", "runs/a.pt"]
    plant(disk, *names)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(disk / "triton"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(disk / "extensions"))
    Path("model.bin").symlink_to(disk / names[0])
    before = contents(disk)
    code = f"""
    Path("model.bin").write_text("trained")
    for path in (Path(os.environ["HF_HOME"], name) for name in {names}):
        path.write_text("new"); path.rename(path.with_name("b" * 64 + ".tmp"))
    """
    ran(guard, code)
    assert contents(disk) == before


def test_new_entries_of_other_downloaders_are_kept_and_outputs_beside_a_cache_are_not(guard, disk):
    plant(disk, "hub/models--a--old/snapshots/c/config.json")
    expected = files(disk)
    entries = ["hub/models--a--old/blobs/0b", "hub/models--a--new/snapshots/c/model.bin"]
    entries += ["torch/hub/checkpoints/net.pth"]
    others = ["hub/models--a--old/snapshots/c/model.bin", "hub/runs/a.pt", "runs/a.pt"]
    others += ["hub/models--a--old/blobs/0c.incomplete", "datasets/cache-1.arrow", "torch/a.pt"]
    code = f"""
    for path in (Path(os.environ["HF_HOME"], name) for name in {entries + others}):
        path.parent.mkdir(parents=True, exist_ok=True); path.write_text("new")
    """
    ran(guard, code)
    assert files(disk) == expected | dict.fromkeys(entries, b"new")


def test_downloads_are_kept_and_nothing_that_the_script_made(guard, disk):
    plant(disk, "hub/models--a--old/blobs/0a", "hub/models--a--old/refs/main")
    plant(disk, "torch/hub/checkpoints/mine.pth")
    expected = files(disk)
    code = """
    import datasets, torch
    from huggingface_hub import hf_hub_download
    url, hub = os.environ["HF_ENDPOINT"], torch.hub.get_dir()
    for repository in ("a/old", "a/new"):
        path = Path(hf_hub_download(repository, "unet/config"))
        path.write_text("trained"); path.with_name("model.pt").write_text("trained")
    hf_hub_download("a/new", "other", local_dir=path.parents[4] / "out")
    for name in ("net.pth", "mine.pth"):
        torch.hub.download_url_to_file(f"{url}/{name}", f"{hub}/checkpoints/{name}")
    for name in ("net.pth", "epoch-1.pth"):
        torch.save({}, f"{hub}/checkpoints/{name}")
    torch.hub._git_archive_link = lambda *_: f"{url}/main.zip"
    torch.hub.load("a/code:main", "net", trust_repo=True, skip_validation=True)
    Path(hub, "a_code_main/model.pt").touch()
    datasets.Dataset.from_generator(lambda: [{"a": 1}]).map(lambda row: {"b": 2})
    print(datasets.DownloadManager().download(f"{url}/rows"))
    """
    error = ran(guard, code)
    rows = str(Path(error.log.split()[-1]).relative_to(disk))
    for repository in ("hub/models--a--old", "hub/models--a--new"):
        expected[f"{repository}/blobs/{blob_of('config')}"] = content_of("config")
        expected[f"{repository}/snapshots/{COMMIT}/unet/config"] = content_of("config")
    expected["hub/models--a--new/refs/main"] = COMMIT.encode()
    expected["torch/hub/checkpoints/net.pth"] = content_of("net.pth")
    expected["torch/hub/a_code_main/hubconf.py"] = b"def net(): pass"
    expected[rows] = content_of("rows")
    found = files(disk)
    assert b"/rows" in found.pop(f"{rows}.json")
    assert found == expected
    assert error.runner.sandbox.warnings() == []


def test_a_native_download_is_kept_and_a_cut_off_one_is_not(guard, disk):
    """The stand-in for hf_xet's session writes through libc, as hf_xet does."""
    code = """
    import ctypes
    from unittest.mock import MagicMock
    from huggingface_hub import file_download, hf_hub_download
    from huggingface_hub.utils import _xet
    def write(_, path):
        os.write(ctypes.CDLL(None).creat(path.encode(), 0o644), b"native")
        if "cut" in path:
            os._exit(0)
    session = MagicMock()
    session.new_file_download_group().__enter__().start_download_file = write
    _xet.get_xet_session = file_download.get_xet_session = lambda: session
    _xet.refresh_xet_connection_info = file_download.refresh_xet_connection_info = MagicMock()
    file_download.is_xet_available = lambda: True
    data = _xet.XetFileData("a" * 64, "")
    file_download.parse_xet_file_data_from_response = lambda *_, **__: data
    hf_hub_download("a/whole", "model"); hf_hub_download("a/cut", "model")
    """
    ran(guard, code)
    assert files(disk / "hub") == {
        f"models--a--whole/blobs/{blob_of('model')}": b"native",
        f"models--a--whole/snapshots/{COMMIT}/model": b"native",
        "models--a--whole/refs/main": COMMIT.encode(),
    }


def test_no_link_leads_a_download_out_of_its_cache(disk, work):
    hub, downloads = disk / "moved", work.parent / "downloads"
    image = downloads / hub.relative_to("/")
    plant(image, "models--a--b/blobs/0a", "models--a--linked/blobs/0a")
    (snapshot := image / "models--a--b/snapshots/c").mkdir(parents=True)
    for name, end in {
        "in": "../../blobs/0a",
        "loose": "../../blobs/0b",
        "out": work / "kept",
    }.items():
        (snapshot / name).symlink_to(end)
    hub.mkdir(parents=True)
    (hub / "models--a--linked").symlink_to(work)
    before = contents(work)
    added = list(caches(["env", f"HF_HUB_CACHE={hub}", "python"])[0].adopt(downloads))
    assert added == [hub / "models--a--b/blobs/0a", hub / "models--a--b/snapshots/c/in"]
    assert contents(work) == before


def test_a_download_that_cannot_be_added_is_named(disk):
    plant(disk, "hub/models--a--b")
    code = """
    from huggingface_hub import hf_hub_download
    os.remove(os.environ["HF_HOME"] + "/hub/models--a--b"); hf_hub_download("a/b", "config")
    """
    (warning,) = ran(PROBE, code).runner.sandbox.warnings()
    assert f"could not be added to {disk}/hub" in warning
    assert files(disk) == {"hub/models--a--b": b"mine"}
