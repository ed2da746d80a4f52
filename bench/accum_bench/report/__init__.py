"""Draws everything in an output folder from its results.jsonl alone."""

from dataclasses import dataclass
from pathlib import Path

from accum_bench.errors import ExitStatus
from accum_bench.report import own_files
from accum_bench.results import store
from accum_bench.run.report.findings import Answer, answers
from accum_bench.run.report.page import write_pages
from accum_bench.run.report.plots import draw_plots
from accum_bench.run.report.summary import outcome, summarize, write_csv


@dataclass(frozen=True)
class Report:
    answers: list[Answer]
    outcome: tuple[ExitStatus, str]


def write_report(folder: Path) -> Report:
    results = store.load(folder)
    summary = summarize(results)
    found = answers(results, summary)
    with own_files.draft_for(folder) as draft:
        write_csv(summary, draft / "summary.csv")
        write_pages(draft, results, summary, found, draw_plots(draft, results, summary))
    return Report(found, outcome(summary))
