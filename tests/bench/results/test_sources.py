"""Results are never joined across a change of code or data."""

import importlib
import sys
from functools import partial

import numpy as np
import pytest
import torch

from accum_bench.errors import InputError
from accum_bench.output.folder import Output
from accum_bench.process.nodes import joining
from accum_bench.results import store
from accum_bench.results.schema import Resumed, Source, Timing
from accum_bench.results.sources import Sources, package_probes, require_resumable
from accum_bench.run.command import RunOptions, _prepare, run_suite
from accum_bench.survey import options
from accum_bench.user_code import loader
from accum_bench.user_code.inputs import recorded
from accum_bench.workloads.provenance import of_batches, of_tensors
from tests.support.pretrained import tiny_model

WORKLOAD = """
import json, pathlib, pyarrow.csv, torch, accum_impls, mine_helper

model, step = torch.nn.Linear(1, 1), accum_impls.naive

def column(name):  # Arrow opens the file itself, where no hook sees it
    return torch.tensor(pyarrow.csv.read_csv(name)["x"].to_pylist())

def work():
    power, weights = json.loads(pathlib.Path("power.json").read_text()), column("weights.csv")
    with open("log.txt", "a") as log:
        print("built", file=log)
    pathlib.Path("log.txt").read_text()
    loss = lambda model, batch: (weights * model(batch["x"]) ** power).sum()
    return model, {"x": column("rows.csv")[:, None]}, accum_impls.Objective(loss, len)
"""
FILES = {
    "mine.py": WORKLOAD,
    "mine_helper.py": "import mine_deep.inner\nX = 1",
    "mine_deep/__init__.py": "",
    "mine_deep/inner.py": "X = 1",
    "power.json": "1",
    "weights.csv": "x\n1.5\n",
    "rows.csv": "x\n1.5\n2.5\n",
    "notes.txt": "1",
}


@pytest.fixture
def project(tmp_path, monkeypatch, suite):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    yield tmp_path
    forget_imports()


def forget_imports():
    loader._import_file.cache_clear()
    loader.load_own_strategy.cache_clear()
    importlib.invalidate_caches()
    for name in [each for each in sys.modules if each.startswith("mine")]:
        del sys.modules[name]


def begin(project, **options):
    """As a new process of `run --resume` would, up to its first launch."""
    forget_imports()
    request = RunOptions("tiny.toml", options, ["cpu"], Output(project / "out", resume=True))
    (scratch := project / "scratch").mkdir(exist_ok=True)
    with joining(request.rendezvous, 1, print) as nodes:
        request.output.begin(_prepare(request, nodes, scratch)[0])


def edit(path, old="1", new="3"):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("workload", ["mine.py:work", "mine:work"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "the (file mine.py|module mine)"),
        ("mine_helper.py", "the module mine_helper"),
        ("mine_deep/inner.py", "the module mine_deep.inner"),
        ("power.json", "the file power.json"),
        ("weights.csv", "the weights and constants"),
        ("rows.csv", "differ in their workloads"),
    ],
)
def test_an_edit_is_refused_until_it_is_undone(project, workload, name, message):
    begin(project, workload=workload)
    stored = (project / "out" / store.FILE_NAME).read_bytes()
    assert str(project).encode() not in stored.partition(b'"sources"')[2]
    edit(project / name, *(("** power", "** power + 1") if name == "mine.py" else ()))
    with pytest.raises(InputError, match=message):
        begin(project, workload=workload)
    assert (project / "out" / store.FILE_NAME).read_bytes() == stored
    (project / name).write_text(FILES[name])
    edit(project / "notes.txt")
    begin(project, workload=workload)


@pytest.mark.parametrize("mode", ["r+", "a+"])
def test_a_file_that_is_opened_for_writing_but_only_read_counts(project, mode):
    edit(
        project / "mine.py", "def work():", f"def work():\n    open('notes.txt', {mode!r}).close()"
    )
    for _ in range(2):
        begin(project, workload="mine.py:work")
    edit(project / "notes.txt")
    with pytest.raises(InputError, match=r"the file notes\.txt"):
        begin(project, workload="mine.py:work")


@pytest.mark.timeout(300)
def test_a_file_that_is_written_long_after_its_opening_does_not(project):
    (project / "own.py").write_text(
        "import accum_impls\n"
        "old, new = (open(name, 'a+b', 0) for name in ('notes.txt', 'new.txt'))\n"
        "def f(*a):\n"
        "    old.write(b'.'), new.write(b'.'), accum_impls.token_normalized(*a)"
    )
    options = {"strategy": ["own.py:f"], "ranks": [1], "repeats": 1}
    run_suite(RunOptions("tiny.toml", options, ["cpu"], Output(project / "out", resume=True)))
    assert store.load(project / "out").of(Timing)
    assert (project / "notes.txt").read_text().startswith("1.")
    begin(project, **options)


def test_a_file_with_a_strategy_draws_the_same_workload_each_time(project):
    for seed in (1, 2):
        torch.manual_seed(seed)
        begin(project, workload="mine.py:work", strategy=["mine.py:step"])
    assert store.load(project / "out").of(Resumed)


@pytest.mark.parametrize("source", ["model", "model/config.json"])
def test_a_models_files_count(project, source):
    (model := tiny_model("llama")).save_pretrained(project / "model")
    (project / "a.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    options = {"model": source, "data": "a.jsonl"}
    begin(project, **options)
    (project / "model/notes.md").write_text("no part of the model")
    begin(project, **options)
    if source == "model":
        model.lm_head.weight.data[0, 0] += 1
        model.save_pretrained(project / "model")
    else:
        edit(project / source, '"silu"', '"relu"')
    with pytest.raises(InputError, match="the model of"):
        begin(project, **options)


def test_other_ids_of_the_same_lengths_count(project):
    tokenizers = pytest.importorskip("tokenizers")
    (project / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}')

    def begin_with(words):
        inner = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
        tokenizers.Tokenizer(inner).save("tokenizer.json")
        begin(project, tokenizer="tokenizer.json", data="a.jsonl")

    begin_with("?ab")
    with pytest.raises(InputError, match="the tokenized rows"):
        begin_with("?ba")


def test_the_builtin_models_shape_counts(project):
    begin(project)
    edit(project / "tiny.toml", "heads = 2", "heads = 4")
    with pytest.raises(InputError, match="the model of"):
        begin(project)


def test_an_installed_package_and_what_it_imports_count(project):
    (packages := project / "site-packages").mkdir()
    for name in ("mine_deep", "mine_helper.py"):
        (project / name).rename(packages / name)
    sys.path.append(str(packages))
    with recorded(project / "scratch") as recorder:
        loader.load_function("mine_helper:X", "strategy")
    sources = Sources(recorder.take(project))
    sources.require_unchanged()
    edit(packages / "mine_deep/inner.py")
    with pytest.raises(InputError, match="the package mine_deep"):
        sources.require_unchanged()


def test_a_package_counts_by_its_code_and_not_by_its_version(project):
    sys.path.append(str(project))
    before = Sources(probes=package_probes(["mine_deep"]))
    assert {"the code of accum_impls", "the code of accum_bench"} < {e.name for e in before.all}
    edit(project / "mine_deep/inner.py")
    with pytest.raises(InputError, match="while the command was running: the code of mine_deep"):
        before.require_unchanged()
    with pytest.raises(InputError, match=r"changed: the code of mine_deep\. "):
        require_resumable(before.all, Sources(probes=package_probes(["mine_deep"])).all, project)


def test_a_survey_rests_on_its_frameworks_code(tmp_path):
    pytest.importorskip("accelerate")
    request = options.SurveyOptions(["accelerate"], ["vit"], False, [], [1], [])
    header, pythons = options.plan(request, {"started": "", "command": ""})
    found = options.sources_of(header, pythons).all
    assert [each.name.split()[3] for each in found[2:]] == ["accelerate", "transformers"]
    store.create(tmp_path, header)  # as an earlier release stored it
    with pytest.raises(InputError, match="stored without digests"):
        Output(tmp_path, resume=True).begin(header.model_copy(update={"sources": found}))


def test_digests_see_every_kind_of_field_and_constant():
    def batches(text="a", array=0, tensor=0):
        return of_batches([{"x": [text], "y": np.array([array]), "z": torch.tensor(tensor)}])

    assert len({batches(), batches(), batches("b"), batches(array=1), batches(tensor=1)}) == 4
    holders = (
        lambda w: partial(torch.mul, other=w),
        lambda w: torch.nn.CrossEntropyLoss(w).forward,
        lambda w: lambda x, weights=w: x,
    )
    for hold in holders:
        assert len({of_tensors(hold(torch.full([2], n))) for n in (1.0, 1.0, 2.0)}) == 2


@pytest.mark.timeout(300)
def test_an_edit_between_two_launches_stops_the_run(project, monkeypatch):
    """The helper is imported only when the strategy is called, so only the ranks see it."""
    (project / "mine_step.py").write_text("from accum_impls import token_normalized as step")
    (project / "own.py").write_text("def f(*a):\n    import mine_step\n    mine_step.step(*a)")
    options = {"strategy": ["own.py:f"], "ranks": [1], "repeats": 2}
    request = RunOptions("tiny.toml", options, ["cpu"], Output(project / "out", resume=True))
    append = store.append

    def append_and_edit(folder, record):
        append(folder, record)
        if isinstance(record, Timing):
            edit(project / "mine_step.py", "token_normalized", "naive")

    with monkeypatch.context() as patch:
        patch.setattr(store, "append", append_and_edit)
        with pytest.raises(InputError, match="running: the module mine_step"):
            run_suite(request)
    results = store.load(project / "out")
    assert [each.path for each in results.of(Source)] == ["mine_step.py"]
    assert len(results.of(Timing)) == 1
    forget_imports()
    with pytest.raises(InputError, match=r"no longer hold.*the module mine_step"):
        run_suite(request)
    edit(project / "mine_step.py", "naive", "token_normalized")
    begin(project, **options)
