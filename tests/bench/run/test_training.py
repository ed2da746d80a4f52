"""--train, with the worker's tasks run in this process."""

import json
import math

import pandas as pd
import pytest
import torch
import torch.distributed as dist

from accum_bench.compare import compare
from accum_bench.errors import InputError
from accum_bench.output.folder import Output
from accum_bench.results import store
from accum_bench.results.schema import Failure, Trained, TrainedReference, Training
from accum_bench.run import multinode
from accum_bench.run.command import RunOptions, run_suite
from accum_bench.run.job import Progress, for_training
from accum_bench.run.report import page
from accum_bench.run.report.summary import outcome, summarize
from accum_bench.run.report.training import training_in_short
from accum_bench.run.training import prepare_training
from accum_bench.run.worker.__main__ import STAGES
from accum_bench.run.worker.context import Context
from accum_bench.run.worker.training import windows_of
from accum_bench.suites.suite import configurations, load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.runtime.text import TextWork
from tests.support.results import entry, write_results

OWN = """
import torch
from accum_impls import Objective

class Model(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) if self.training else None

def work():
    model = Model(torch.nn.Linear(3, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
    batch = {"x": torch.randn(40, 3), "weight": torch.rand(40) ** 3}
    loss = lambda model, b: (model(b["x"])[:, 0].square() * b["weight"]).sum()
    return model, batch, Objective(loss, lambda b: b["weight"].sum())
"""


def write_rows(folder, numbers):
    lines = ({"prompt": f"Say {n}.", "completion": f"{n} and " * (1 + n**2 % 7)} for n in numbers)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return str(folder / "rows.jsonl")


@pytest.fixture
def run(tmp_path, suite, monkeypatch):
    """Returns the exit status, the summary and the jobs. `stop_at` is a task that interrupts."""
    monkeypatch.setattr(page, "draw_plots", lambda *given: ([{}] * len(given[-1]), []))
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def run(stop_at=None, resume=False, **options):
        jobs = []

        def launch(job, on_progress):
            jobs.append(job)
            context = Context(job, torch.device("cpu"))
            on_progress(Progress(records=context.set_up()))
            for task in job.tasks:
                if stop_at == (task.stage, task.configuration, task.repeat):
                    raise KeyboardInterrupt
                on_progress(Progress(records=STAGES[task.stage](context, task)))

        monkeypatch.setattr(multinode, "launch", launch)
        options = {"train": 3, "seeds": 2, "held_out": 12, "ranks": 1} | options
        if "mine.py" not in options.get("workload", ""):
            options["data"] = write_rows(tmp_path, range(70))
        out = Output(tmp_path / "out", resume)
        status = run_suite(RunOptions(str(suite), options, ["cpu"], out, times_nothing=True))
        table = pd.read_csv(out.folder / "summary.csv") if status != 130 else None
        return status, table, jobs

    yield run
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("optimizer", "clip"), [("sgd", 0), ("sgd", 0.05), ("adamw", 0), ("adamw", 0.05)]
)
def test_the_figures_are_those_of_a_plain_loop(run, optimizer, clip):
    names = ["undivided", "tuned", "full_batch"]
    status, table, jobs = run(strategy=names, optimizer=optimizer, clip=clip, learning_rate=0.02)
    work, (plan,) = TextWork(jobs[-1].recipe), jobs[-1].training
    held_out = work.collate(work.recipe.rows[:12])

    def trained(seed, size, steps=3):
        model = work.build_model()
        kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam
        stepper = kind(model.parameters(), lr=0.02)
        for rows in windows_of(work, plan, seed)[:steps]:
            for start in range(0, 8, size):
                model(**work.collate(rows[start : start + size]))["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
            stepper.step()
            stepper.zero_grad()
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        return weights, model(**held_out)["loss"].item()

    first = trained(0, 8, steps=0)[0]
    whole, undivided = ([trained(seed, size) for seed in (0, 1)] for size in (8, 2))
    losses = [(each[0][1] + each[1][1]) / 2 for each in (undivided, whole, whole)]
    shares = [
        float((a[0] - b[0]).norm() / (b[0] - first).norm())
        for a, b in zip(undivided, whole, strict=True)
    ]
    assert status == 0
    assert list(table.held_out_loss) == pytest.approx(losses, abs=2e-5)
    assert list(table.weight_distance) == pytest.approx([sum(shares) / 2, 0, 0], abs=1e-3)
    assert min(shares) > 0.05


@pytest.mark.parametrize(
    ("workload", "exact", "precision"),
    [
        ("ppo", "fused", "fp32"),
        ("contrastive", "grad_cached", "fp32"),
        ("mine.py:work", "token_normalized", "fp16"),
    ],
)
def test_other_workloads(run, tmp_path, workload, exact, precision):
    (tmp_path / "mine.py").write_text(OWN)
    workload = workload.replace("mine", f"{tmp_path}/mine")
    status, table, _ = run(
        workload=workload, strategy=["naive", exact], optimizer="sgd", precision=precision
    )
    assert (status, list(table.verdict)) == (0, ["fail", "pass"])
    assert table.weight_distance[1] < 2e-3 < 0.05 < table.weight_distance[0]
    assert table.training[1] == "no measurable difference"


def test_another_head(run):
    status, table, _ = run(model="t5", strategy=["naive", "fused"], optimizer="sgd", train=2)
    assert status == 0
    assert table.weight_distance[1] < 1e-3 < 0.05 < table.weight_distance[0]


def test_resume_trains_only_what_is_left(run, tmp_path):
    options = {"strategy": ["naive", "token_normalized"], "seeds": 3}
    assert run(stop_at=("training", 1, 2), **options)[0] == 130
    with pytest.raises(InputError, match="differ in their training"):
        run(resume=True, **options, optimizer="sgd")
    status, table, (job,) = run(resume=True, **options)
    left = {(task.stage, task.configuration, task.repeat) for task in job.tasks}
    assert left == {("reference", 1, 2), ("training", 1, 2)}
    assert status == 0
    assert table.weight_distance[1] < 1e-3 < table.weight_distance[0]
    references = store.load(tmp_path / "out").of(TrainedReference)
    assert [each.distance_to_seed_0 > 0 for each in references] == [False, True, True]


def prepare(folder, numbers, **options):
    options = {"data": write_rows(folder, numbers), "train": 30, "batch": 4} | options
    suite = load_suite("default", options)
    workload = prepare_workloads(suite, folder, print)[0].workload
    found = configurations(suite, workload.name, "cpu")
    (plan,), recipes = prepare_training(suite, [workload], found, folder)
    return plan, TextWork(recipes[for_training(workload.name)])


def test_no_held_out_row_is_trained_on_even_where_rows_repeat(tmp_path):
    plan, work = prepare(tmp_path, [*range(50), *range(25)])
    held_out = {tuple(work.recipe.rows[place].ids) for place in plan.held_out}
    by_seed = [windows_of(work, plan, seed) for seed in range(3)]
    seen = {tuple(row.ids) for windows in by_seed for rows in windows for row in rows}
    assert 0 < len(plan.held_out) < 4 * plan.first_window
    assert not held_out & seen
    assert {len(windows) for windows in by_seed} == {30}
    assert by_seed[0] == windows_of(work, plan, 0) != by_seed[1]


@pytest.mark.parametrize(
    ("numbers", "options", "message"),
    [
        (range(7), {}, "needs 8 rows"),
        ([3] * 40, {}, "repeats its rows"),
        (range(9), {"train": -1}, "--train takes a number of steps"),
        (range(9), {"train": 0, "clip": 1}, "--clip needs --train"),
        (range(9), {"optimizer": "adam"}, "Did you mean 'adamw'"),
        (range(9), {"learning_rate": math.nan}, "--learning-rate: Input should be a finite"),
        (range(9), {"clip": -1}, "--clip: Input should be greater"),
        (range(9), {"seeds": 0}, "--seeds: Input should be greater"),
    ],
)
def test_bad_input_is_refused(tmp_path, numbers, options, message):
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, numbers, **options)


def test_which_runs_train(tmp_path):
    (path := tmp_path / "mine.toml").write_text("[train]\nsteps = 4\nranks = 2\nmicro_batch = 1")
    own = load_suite(str(path), {"ranks": 1}).train
    assert (own.steps, own.ranks, own.micro_batch) == (4, None, [1])
    path.write_text("[train]\nsteps = 4\nranks = 3")
    with pytest.raises(InputError, match="ranks 3, which the sweep lacks"):
        load_suite(str(path), {})
    assert load_suite("default", {"repeats": 8, "optimizer": "sgd"}).train.optimizer == "sgd"
    assert load_suite("default", {"train": 5}).train.ranks is None
    for name, options in (("default", {"train": 0}), ("default", {"batch": 2}), ("gpu", {})):
        assert load_suite(name, options).train is None


def with_training(folder, gaps, full=(2.0, 2.1, 1.9), failure=None):
    """The spread between these seeds is 0.1."""
    plan = Training(
        workload="toy on text",
        batch=4,
        steps=9,
        seeds=len(full),
        clip=None,
        optimizer="sgd",
        learning_rate=1,
        first_window=1,
        windows=9,
        held_out=[0, 1],
        configurations=[0],
    )
    write_results(folder, [entry("naive", error=0.4, failure=failure)], training=[plan])
    for seed, loss in enumerate(full):
        reference = TrainedReference(
            workload=plan.workload,
            device="cpu",
            precision="fp32",
            batch=4,
            seed=seed,
            first_loss=3,
            held_out_loss=loss,
            moved=4,
            distance_to_seed_0=2 * bool(seed),
        )
        store.append(folder, reference)
    for seed, gap in enumerate(gaps):
        loss = full[seed] + gap
        store.append(folder, Trained(configuration=0, seed=seed, held_out_loss=loss, distance=1))
    results = store.load(folder)
    summary = summarize(results)
    return summary, " ".join(page.answers(results, summary)[0].training)


@pytest.mark.parametrize(
    ("gaps", "words"),
    [
        ((0.03, -0.02, 0.05), "No measurable difference: naive (wrong gradient)"),
        ((1e-3, 1e-3, 1e-3), "No measurable difference"),
        (
            (0.05, 0.051, 0.049),
            "Higher loss: naive (wrong gradient). Held-out loss differs by +0.05",
        ),
        ((-0.3, -0.31, -0.29), "Lower loss: naive"),
        ((0.1, 0.2, 3.0), "Unclear: naive"),
        ((0.5, -0.5, 0.0), "Unclear: naive"),
        ((0.1, math.nan, 0.1), "Diverged: naive"),
        ((0.0, 0.0), "Unfinished: naive"),
    ],
)
def test_what_came_out_is_said(tmp_path, gaps, words):
    summary, text = with_training(tmp_path, gaps)
    in_short = training_in_short(store.load(tmp_path), summary)
    assert words in text
    assert ("no measurable difference" in in_short) == words.startswith("No measurable")
    assert "from 3.000 to 2.000. Between seeds it varies by 0.10, and its weights by 50%" in text


def test_the_first_screen_tells_of_the_weights_and_of_a_training_that_failed(tmp_path):
    for name, full in {"learned": (2.0, 2.1, 1.9), "rose": (3.0, 3.5, 2.9)}.items():
        summary, _ = with_training(tmp_path / name, (0.03, -0.02, 0.05), full)
        text = training_in_short(store.load(tmp_path / name), summary)
        assert "no measurable difference in held-out loss. The weights differ by 25%" in text
        assert ("learned nothing" in text) == (name == "rose")


def test_without_a_spread_or_a_reference_nothing_is_called_the_same(tmp_path):
    summary, text = with_training(tmp_path / "one", [0.01], full=[2.0])
    assert (summary.training[0], summary.weight_distance[0]) == ("unclear", 0.25)
    assert "One seed gives no spread" in text
    _, text = with_training(tmp_path / "nan", [0, 0], full=[2.0, math.inf])
    assert "the full batch diverged" in text
    assert "measurable" not in text
    page.write_report(tmp_path / "nan")


@pytest.mark.parametrize("stage", ["reference", "training"])
def test_a_crash_in_training_keeps_the_verdict_and_the_times(tmp_path, stage):
    failure = Failure(configuration=0, stage=stage, status="crash", message="it broke")
    summary, _ = with_training(tmp_path / "new", [], failure=failure)
    with_training(tmp_path / "old", [0, 0, 0])
    assert "its training" in compare(tmp_path / "old", tmp_path / "new", 0.1).worse[0]
    assert (summary.status[0], summary.verdict[0], summary.step_ms[0]) == ("ok", "fail", 1000)
    assert outcome(summary)[0] == 4
