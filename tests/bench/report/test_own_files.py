"""No command replaces a file that accum-bench did not write, or that was edited since."""

import json
import shutil

import pytest

from accum_bench.cli.report import redraw
from accum_bench.errors import InputError
from accum_bench.output.folder import Output
from accum_bench.output.json_file import require_writable, write_json
from accum_bench.report import own_files
from accum_bench.results import store
from accum_bench.run.report.plots import PLOT_FILES
from accum_impls.verify import Verdict
from tests import ROOT
from tests.support.results import entry, write_results

REPORT = ROOT / "reports/gpu"
PLOT = "plots/error-vs-skew.png"
NAMES = ["README.md", "index.html", "summary.csv", PLOT]
DRAWING = {name: (REPORT / name).read_bytes() for name in NAMES}


def tree(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def assert_refused(folder, action, name):
    before = tree(folder)
    with pytest.raises(InputError, match=name):
        action()
    assert tree(folder) == before


@pytest.fixture
def out(tmp_path):
    """A folder from before the list of files."""
    return shutil.copytree(REPORT, tmp_path / "out", ignore=shutil.ignore_patterns(".*"))


@pytest.mark.parametrize("name", [*NAMES, "plots", own_files.LIST_NAME])
@pytest.mark.parametrize("kind", ["file", "link", "dangling link"])
def test_a_file_of_the_users_is_refused_before_anything_is_written(tmp_path, name, kind):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    if kind == "file":
        path.write_text("mine")
    else:
        path.symlink_to(tmp_path / "elsewhere")
    if kind == "link":
        (tmp_path / "elsewhere").mkdir() if name == "plots" else path.write_text("mine")
    assert_refused(tmp_path, lambda: own_files.write(tmp_path / "out", DRAWING), name)


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("is_listed", [False, True])
def test_an_edit_in_the_middle_is_refused_until_the_file_is_moved(out, name, is_listed):
    if is_listed:
        own_files.write(out, DRAWING)
    (out / name).write_bytes(DRAWING[name].replace(b"tuned", b"my favourite", 1))
    assert_refused(out, lambda: own_files.write(out, DRAWING), name)
    (out / name).rename(out / "mine")
    own_files.write(out, DRAWING)
    assert (out / name).read_bytes() == DRAWING[name]


def test_listed_files_are_replaced_and_a_hard_link_keeps_its_content(out):
    own_files.write(out, DRAWING)
    (out / "backup").hardlink_to(out / "README.md")
    own_files.write(out, dict.fromkeys(NAMES, b"new"))
    assert {(out / name).read_bytes() for name in NAMES} == {b"new"}
    assert (out / "backup").read_bytes() == DRAWING["README.md"]
    assert not (out / "earlier-1").exists()


def test_pages_of_another_release_are_drawn_again_and_kept(out):
    newer = {name: content.replace(b"tuned", b"renamed") for name, content in DRAWING.items()}
    own_files.write(out, newer | {PLOT: b"from another matplotlib"})
    assert (out / "README.md").read_bytes() == newer["README.md"] != DRAWING["README.md"]
    assert {name: (out / "earlier-1" / name).read_bytes() for name in NAMES} == DRAWING


def test_an_edited_page_without_its_twin_is_refused(out):
    (out / "index.html").unlink()
    (out / "README.md").write_bytes(DRAWING["README.md"].replace(b"tuned", b"my favourite"))
    assert_refused(out, lambda: own_files.write(out, DRAWING), "README.md")


def test_a_lone_page_of_another_release_is_drawn_again_and_kept(out):
    (out / "index.html").unlink()
    newer = {name: content.replace(b"tuned", b"renamed") for name, content in DRAWING.items()}
    own_files.write(out, newer)
    assert (out / "earlier-1/README.md").read_bytes() == DRAWING["README.md"]


def test_notes_under_both_pages_are_not_taken_for_another_release(out):
    for name in own_files.PAGES:
        (out / name).write_bytes(DRAWING[name] + b"My notes.\n")
    assert_refused(out, lambda: own_files.write(out, DRAWING), "README.md")


@pytest.mark.parametrize("report", ["gpu", "peers-135m", "survey"])
def test_each_kind_of_report_spares_the_users_page(tmp_path, report):
    shutil.copy(ROOT / "reports" / report / store.FILE_NAME, tmp_path)
    (tmp_path / "index.html").write_text("<!doctype html>\n<title>Mine</title></html>\n")
    assert_refused(tmp_path, lambda: redraw(tmp_path), "index.html")


@pytest.mark.parametrize("name", ["README.md", "plots/throughput-vs-memory-2.png", "logs"])
def test_resume_refuses_before_it_runs(tmp_path, name):
    header = store.load(write_results(tmp_path, [entry("tuned")])).header
    (tmp_path / "plots").mkdir()
    for each in (name, "plots/mine.png"):
        (tmp_path / each).write_text("mine")
    assert_refused(tmp_path, lambda: Output(tmp_path, True).begin(header, PLOT_FILES), name)
    (tmp_path / name).unlink()
    Output(tmp_path, True).begin(header, PLOT_FILES)


def test_resume_cuts_off_no_line_but_its_own(tmp_path):
    with (write_results(tmp_path, [entry("tuned")]) / store.FILE_NAME).open("a") as file:
        file.write("my note")
    assert_refused(tmp_path, lambda: store.reopen(tmp_path), "last line")


def test_a_log_takes_a_free_name(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/2-crash.log").write_text("mine")
    assert store.keep_log(tmp_path, "crash", "ours").read_text() == "ours"
    assert (tmp_path / "logs/2-crash.log").read_text() == "mine"


@pytest.mark.parametrize("text", ["def f(): ...", json.dumps({"rows": 1}, indent=2) + "\n", "[]"])
def test_json_names_no_file_of_the_users(tmp_path, text):
    (tmp_path / "input").write_text(text)
    (tmp_path / "link").symlink_to("input")
    for name in ("input", "link"):
        with pytest.raises(InputError, match="not an earlier answer"):
            require_writable(tmp_path / name)


def test_json_replaces_an_empty_file_and_an_earlier_answer(tmp_path):
    (path := tmp_path / "answer.json").touch()
    plan = {"micro_batch_sizes": [2], "peak_mib": 0.1, "step_ms": 1e-3}
    for answer in (Verdict("fail", explanation="× 2").as_json(), plan, {}):
        require_writable(path)
        write_json(path, answer)
    assert json.loads(path.read_text()) == {}
