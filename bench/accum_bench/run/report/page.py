"""Draws a run's folder from its results.jsonl alone."""

from pathlib import Path

import pandas as pd

from accum_bench.catalogue import entry_of
from accum_bench.report import own_files, phrases
from accum_bench.report.answer import Answer, Report
from accum_bench.report.facts import facts_of, notices_of
from accum_bench.report.plots import Plot
from accum_bench.report.renderer import render
from accum_bench.report.table import write_csv
from accum_bench.results import store
from accum_bench.results.store import Results
from accum_bench.run.report.findings import answers
from accum_bench.run.report.plots import draw_plots
from accum_bench.run.report.summary import CSV_COLUMNS, outcome, summarize
from accum_bench.run.report.table import build_table


def write_pages(
    folder: Path, results: Results, summary: pd.DataFrame, answers: list[Answer], plots: list[Plot]
) -> None:
    header = results.header
    winners = {answer.winner for answer in answers if answer.winner is not None}
    columns, lines = build_table(summary, winners)
    content = {
        "answers": answers,
        "notices": _about_the_cpu(results, summary) + notices_of(results),
        "columns": columns,
        "lines": lines,
        "legend": _legend(results),
        "plots": plots,
        "strategies": {
            name: f"{entry_of(name).does}. Exact when {entry_of(name).exact_when}"
            for name in summary.strategy.unique()
        },
        "facts": facts_of(results),
        "command": header.command,
    }
    render(folder, content)


def _about_the_cpu(results: Results, summary: pd.DataFrame) -> list[str]:
    if not (summary.device == "cpu").any():
        return []
    sharing = " that share its cores" if results.header.nodes == 1 else ""
    return [
        f"Times and memory marked CPU were measured on a CPU, with gloo between ranks{sharing}. "
        "They do not predict a GPU's."
    ]


def _legend(results: Results) -> str:
    header = results.header
    return (
        "Gradient error is the relative L2 distance from the full batch in float64. A pass is "
        "exact in float64 and within the tolerance in its own precision; nothing else can win. "
        "A step is accumulation plus AdamW on the slowest rank, with dropout off, and only real "
        f"tokens count. Times are means of {phrases.plural(header.steps, 'step')} in "
        f"{header.repeats} fresh launch{'es' if header.repeats > 1 else ''}; brackets hold 95% "
        "intervals over launches. Peak memory is the tensors of the fullest rank, weights and "
        "optimizer included. k, padding and communication are those of the verified window."
    )


def write_report(folder: Path) -> Report:
    results = store.load(folder)
    summary = summarize(results)
    found = answers(results, summary)
    with own_files.draft_for(folder) as draft:
        write_csv(summary, draft / "summary.csv", CSV_COLUMNS)
        write_pages(draft, results, summary, found, draw_plots(draft, results, summary))
    return Report(found, outcome(summary))
