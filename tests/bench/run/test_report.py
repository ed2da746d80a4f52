import json
import math
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt

from accum_bench.catalogue import CATALOGUE, takes
from accum_bench.cli.report import redraw
from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.errors import InputError
from accum_bench.results import store
from accum_bench.results.schema import FORMAT, Failure
from accum_bench.results.statistics import estimate, speed_up
from accum_bench.run.report.page import answers, write_report
from accum_bench.run.report.snippet import training_loop
from accum_bench.run.report.summary import outcome, summarize
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.transformer import Transformer
from tests import ROOT
from tests.support.results import entry, write_results

REPORTS = sorted(
    [*ROOT.glob("reports/*/results.jsonl"), *ROOT.glob("reports/training/*/results.jsonl")]
)


def failure(status, stage="timing"):
    return Failure(configuration=0, stage=stage, status=status, message="it broke")


def read(folder, *entries, **options):
    results = store.load(write_results(folder, entries, **options))
    summary = summarize(results)
    return summary, answers(results, summary)[0]


def test_only_a_correct_and_finished_configuration_wins(tmp_path):
    summary, answer = read(
        tmp_path,
        entry("naive", [0.1] * 3, error=0.4),
        entry("tuned", [0.1] * 3, used=3),
        entry("fused", [0.1] * 3, failure=failure("oom")),
        entry("token_normalized", [2.0] * 3),
        entry("full_batch", [3.0] * 3),
    )
    assert list(summary.verdict) == ["fail", "inconclusive", "pass", "pass", "pass"]
    assert answer.winner == 3
    assert "token_normalized at micro-batch 1 on 1 rank, with 500 tokens/s" in answer.headline
    assert math.isnan(summary.tokens_per_s[2])


def test_without_a_correct_configuration_none_wins(tmp_path):
    _, answer = read(tmp_path, entry("naive", error=math.inf))
    assert (answer.winner, answer.code) == (None, None)
    assert "not finite" in answer.findings[0]


def test_the_slowest_and_the_fullest_rank_count(tmp_path):
    summary, _ = read(tmp_path, entry("tuned", [2.0] * 3, ranks=2))
    assert summary.step_ms[0] == pytest.approx(2000)
    assert summary.peak_mib[0] == 2


def test_a_loss_for_tuned_is_said(tmp_path):
    _, answer = read(tmp_path, entry("tuned", [2.0] * 3), entry("token_normalized"))
    assert any("runs at 0.50×" in finding for finding in answer.findings)
    assert any("tuned is slower" in finding for finding in answer.findings)


def test_a_lead_within_the_noise_is_called_that(tmp_path):
    _, answer = read(tmp_path, entry("tuned", [0.8, 1.1, 1.0]), entry("token_normalized"))
    assert "no measurable difference" in answer.headline


def test_intervals():
    # The logarithms are -1, 0 and 1, and t with two degrees of freedom is 4.3027.
    spread = math.exp(4.3027 / math.sqrt(3))
    assert estimate([1 / math.e, 1, math.e]) == pytest.approx((1, 1 / spread, spread), rel=1e-4)
    assert math.isnan(estimate([3]).low)
    assert speed_up({0: 1, 1: 10}, {0: 2, 1: 20}) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize(
    ("other", "options", "status"),
    [
        (entry("naive", error=0.4), {}, 0),
        (entry("tuned", error=0.4), {}, 1),
        (entry("tuned", error=0.4), {"adds_over_rows": False}, 0),
        (entry("tuned", used=2), {}, 3),
        (entry("tuned", failure=failure("oom")), {}, 0),
        (entry("tuned", failure=failure("crash")), {}, 4),
        (entry("tuned", failure=failure("timeout")), {}, 4),
    ],
)
def test_exit_status(tmp_path, other, options, status):
    assert outcome(read(tmp_path, entry("token_normalized"), other, **options)[0])[0] == status


def test_users_text_stays_text(tmp_path):
    name = "=1+1 <script>x</script> | $\\broken{$ ``` [a](b) *c* _d_"
    write_report(write_results(tmp_path, [entry("tuned"), entry("tuned", ranks=2)], name))
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "<script>x" not in page
    assert "&lt;script&gt;x" in page
    assert "http" not in page.replace("base64,", "\0").split("\0")[0]
    twin = (
        MarkdownIt("commonmark").enable("table").render((tmp_path / "README.md").read_text("utf-8"))
    )
    assert f"<h2>{name.replace('<', '&lt;').replace('>', '&gt;')}: CPU" in twin
    assert twin.partition("All configurations")[2].count("<tr>") == 3
    assert pd.read_csv(tmp_path / "summary.csv").workload[0] == f"'{name}"


def test_a_line_cut_off_by_a_kill_is_passed_over_but_a_broken_one_is_named(tmp_path):
    path = write_results(tmp_path, [entry("tuned")]) / store.FILE_NAME
    whole = store.load(tmp_path).records
    path.write_bytes(path.read_bytes()[:-5])
    assert store.load(tmp_path).records == whole[:-1]
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(InputError, match=f"line {len(whole) + 1}"):
        store.load(tmp_path)


def test_a_run_stopped_before_its_first_result_can_be_drawn(tmp_path):
    path = write_results(tmp_path, [entry("tuned")]) / store.FILE_NAME
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    assert write_report(tmp_path).answers[0].winner is None
    assert list(pd.read_csv(tmp_path / "summary.csv").status) == ["unfinished"]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_format_opens_whole(tmp_path, version):
    stored = (ROOT / f"tests/bench/results/formats/{version}.jsonl").read_text("utf-8")
    (tmp_path / store.FILE_NAME).write_text(stored, "utf-8")
    results = store.load(tmp_path)
    opened = [each.model_dump(mode="json", exclude_unset=True) for each in results.records]
    assert results.header.format == version
    assert opened == [json.loads(line) for line in stored.splitlines()[1:]]
    assert set(summarize(results).status) == {"ok"}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / store.FILE_NAME).write_text('{"format": 99}\n')
    with pytest.raises(InputError, match="has format 99"):
        store.load(tmp_path)


@pytest.mark.parametrize("stored", REPORTS, ids=lambda path: path.parent.name)
def test_a_committed_report_is_what_its_results_give(tmp_path, stored):
    shutil.copytree(stored.parent, tmp_path, dirs_exist_ok=True)
    redraw(tmp_path)
    for name in ("README.md", "summary.csv"):
        assert (tmp_path / name).read_text("utf-8") == (stored.parent / name).read_text("utf-8")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", [name for name in CATALOGUE if takes(name, "causal_lm")])
def test_the_lines_to_copy_train_a_model(strategy, precision):
    row = SimpleNamespace(
        strategy=strategy, micro_batch=2, batch=3, ranks=1, precision=precision, device="cpu"
    )
    row.sync_each, row.is_packed = strategy == "fused", precision != "fp16"
    model = Transformer(BuiltinModel(vocabulary=9, width=8, mlp_width=8, layers=1, heads=2))
    rows = [Row([1, 2, 3, 4], 1), Row([5, 6], 1), Row([7, 8, 1], 2)]
    before = model(**collate(rows))["loss"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    names = {"model": model, "optimizer": optimizer, "collate": collate, "loader": [rows] * 12}
    exec(training_loop(row, SimpleNamespace(loss="causal_lm", head="", max_length=4)), names)
    assert model(**collate(rows))["loss"] < 0.9 * before


def test_the_lines_for_another_head_give_the_full_batchs_step():
    row = SimpleNamespace(strategy="fused", micro_batch=1, batch=2, ranks=1, precision="fp32")
    row.sync_each, row.device = False, "cpu"

    class Tagger(torch.nn.Embedding):
        def forward(self, input_ids, labels, attention_mask):
            logits = super().forward(input_ids).transpose(1, 2)
            return SimpleNamespace(loss=torch.nn.functional.cross_entropy(logits, labels))

    model, rows = Tagger(9, 9), [Row([1, 2, 3, 4], 1), Row([5, 6], 1)]
    due = model.weight - torch.autograd.grad(model(**collate(rows)).loss, model.weight)[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    names = {"model": model, "optimizer": optimizer, "collate": collate, "loader": [rows]}
    exec(training_loop(row, SimpleNamespace(loss="sums", head="token-classification")), names)
    torch.testing.assert_close(model.weight, due)


def test_a_loss_within_the_noise_is_not_called_slower(tmp_path):
    stored = ROOT / "reports/gpu/results.jsonl"
    (tmp_path / "results.jsonl").write_bytes(stored.read_bytes())
    findings = " ".join(write_report(tmp_path).answers[0].findings)
    assert "no measurable difference" in findings
    assert "is no faster" in findings
    assert "is slower" not in findings
