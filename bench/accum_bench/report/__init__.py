"""Draws everything in an output folder from its results.jsonl alone."""

from dataclasses import dataclass
from pathlib import Path

from accum_bench import store
from accum_bench.errors import ExitStatus
from accum_bench.report.answer import Answer, answers
from accum_bench.report.pages import write_pages
from accum_bench.report.plots import draw_plots
from accum_bench.report.summary import outcome, summarize, write_csv


@dataclass(frozen=True)
class Report:
    answers: list[Answer]
    outcome: tuple[ExitStatus, str]


def write_report(folder: Path) -> Report:
    results = store.load(folder)
    summary = summarize(results)
    write_csv(summary, folder / "summary.csv")
    found = answers(results, summary)
    write_pages(folder, results, summary, found, draw_plots(folder, results, summary))
    return Report(found, outcome(summary))
