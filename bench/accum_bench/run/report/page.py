"""Draws a run's folder from its results.jsonl alone."""

from pathlib import Path

import pandas as pd

from accum_bench.catalogue import entry_of
from accum_bench.report import own_files, phrases
from accum_bench.report.answer import Answer, Report
from accum_bench.report.facts import facts_of, notices_of
from accum_bench.report.renderer import render
from accum_bench.report.table import write_csv
from accum_bench.results import store
from accum_bench.results.store import Results
from accum_bench.run.report.findings import findings_of
from accum_bench.run.report.framework_defaults import ABOUT_DEFAULTS, framework_defaults
from accum_bench.run.report.plots import draw_plots
from accum_bench.run.report.recommendation import recommend
from accum_bench.run.report.snippet import trainer_lines, training_loop
from accum_bench.run.report.summary import CSV_COLUMNS, outcome, scenarios_of, summarize
from accum_bench.run.report.table import build_table
from accum_bench.run.report.training import describe_training, training_findings, training_in_short


def answers(results: Results, summary: pd.DataFrame) -> list[Answer]:
    workloads, found = {each.name: each for each in results.header.workloads}, []
    for rows in scenarios_of(summary):
        workload = workloads[rows.workload.iloc[0]]
        advice = recommend(rows, results.header.memory_limit)
        shown, further = advice.shown, {}
        if advice.fallback is not None:
            further["a plain loop"] = training_loop(advice.fallback, workload)
            if lines := trainer_lines(advice.fallback, workload):
                further["Trainer"] = lines
        found.append(
            Answer(
                title=phrases.scenario_title(rows.iloc[0]),
                model=phrases.describe_model(workload),
                winner=None if advice.winner is None else advice.winner.name,
                headline=advice.headline,
                code=None if shown is None else training_loop(shown, workload),
                findings=findings_of(results, summary, rows, advice.winner),
                trainer_code=None if shown is None else trainer_lines(shown, workload),
                further_code=further,
                training_in_short=training_in_short(results, rows),
                training=training_findings(results, rows),
            )
        )
    return found


def write_pages(
    folder: Path, results: Results, summary: pd.DataFrame, answers: list[Answer]
) -> None:
    winners = {answer.winner for answer in answers if answer.winner is not None}
    columns, lines = build_table(summary, winners)
    own_plots, plots = draw_plots(folder, results, summary, answers)
    content = {
        "sections": [
            {
                "answer": answer,
                "overview": own.get("throughput-vs-memory"),
                "training": own.get("training"),
            }
            for answer, own in zip(answers, own_plots, strict=True)
        ],
        "notices": _about_the_cpu(results, summary) + notices_of(results),
        "defaults": framework_defaults(pd.concat(scenarios_of(summary))),
        "about_defaults": ABOUT_DEFAULTS,
        "columns": columns,
        "lines": lines,
        "legend": _legend(results, summary),
        "plots": plots,
        "strategies": {
            name: f"{entry_of(name).does}. Exact when {entry_of(name).exact_when}"
            for name in summary.strategy.unique()
        },
        "facts": facts_of(results) + _about_the_training(results),
        "command": results.header.command,
    }
    render(folder, content, "run-")


def _about_the_cpu(results: Results, summary: pd.DataFrame) -> list[str]:
    if not (summary.timed & (summary.device == "cpu")).any():
        return []
    sharing = " that share its cores" if results.header.nodes == 1 else ""
    return [
        f"Times and memory marked CPU were measured on a CPU, with gloo between ranks{sharing}. "
        "They do not predict a GPU's."
    ]


def _about_the_training(results: Results) -> list[tuple[str, str]]:
    plans = results.header.training
    return [
        (
            "Training",
            (f"{plan.workload}, batch {plan.batch}: " if len(plans) > 1 else "")
            + f"{describe_training(plan)}; each seed draws from {plan.windows * plan.batch:,} "
            f"rows, and {len(plan.held_out):,} others are held out. The line on the data describes "
            "only the rows that were checked and timed.",
        )
        for plan in plans
    ]


def _legend(results: Results, summary: pd.DataFrame) -> str:
    header = results.header
    text = (
        "Gradient error is the relative L2 distance from the full batch in float64. A pass is "
        "exact in float64 and within the tolerance in its own precision; nothing else can win. "
    )
    if summary.timed.any():
        text += (
            "A step is accumulation plus AdamW on the slowest rank, with dropout off, and only "
            f"real tokens count. Times are means of {phrases.plural(header.steps, 'step')} in "
            f"{header.repeats} fresh launch{'es' if header.repeats > 1 else ''}; brackets hold 95% "
            "intervals over launches. Peak memory is the tensors of the fullest rank, weights and "
            "optimizer included. "
        )
    if header.training:
        text += "Held-out loss and weight distance are means over the data seeds. "
    return text + (
        "k is the number of micro-batches that a rank has in a step. It, the padding and the "
        "communication are those of the verified window."
    )


def write_report(folder: Path, memory_limit: int | None = None) -> Report:
    """`memory_limit` replaces that of the run."""
    results = store.load(folder)
    if memory_limit is not None:
        header = results.header.model_copy(update={"memory_limit": memory_limit})
        results = Results(header, results.records)
    summary = summarize(results)
    found = answers(results, summary)
    with own_files.draft_for(folder) as draft:
        write_csv(summary, draft / "summary.csv", CSV_COLUMNS)
        write_pages(draft, results, summary, found)
    return Report(found, outcome(summary))
