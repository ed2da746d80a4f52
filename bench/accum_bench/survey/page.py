"""Draws a survey's folder from its results.jsonl alone."""

from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from accum_bench.report import own_files
from accum_bench.report.answer import Report
from accum_bench.report.phrases import describe_hardware, plural, relative_error, span
from accum_bench.report.renderer import render
from accum_bench.report.table import write_csv
from accum_bench.survey import catalogue, records
from accum_bench.survey.findings import answer, entrants
from accum_bench.survey.marks import MARKS, mark_of
from accum_bench.survey.plots import PLOT_FILE, draw_plot
from accum_bench.survey.scripts import script, script_name
from accum_bench.survey.table import CSV_COLUMNS, outcome, row_accounts, table_of
from accum_bench.survey.triage import BUG

_METHOD = (
    "Each framework trains a tiny model in fp32 on a CPU, with micro-batches of 2 rows and k = 4, "
    "and without dropout or clipping. The gradient that reaches its optimizer is held against the "
    "model's own loss on the whole window in float64. Errors are relative L2 distances, and their "
    "size depends on the data. A router's balance loss is turned on. Clipping and Adam take out "
    "a factor on the whole gradient, so what survives them is the error at equal lengths."
)
_OTHER_SCRIPTS = "accum-bench report writes one into scripts/ for every framework and model."
_ACCOUNTS = [
    "framework",
    "a last window of 2 micro-batches",
    f"{catalogue.ODD_COUNT} rows on 2 ranks",
    f"its retry when {catalogue.OOM_MICRO_BATCH} × {catalogue.OOM_K} runs out of memory and "
    f"{catalogue.OOM_LIMIT} rows fit",
]


def write_report(folder: Path) -> Report:
    survey = records.load(folder)
    header, frame = survey.header, table_of(survey)
    found = answer(header, frame)
    shown = frame[frame.verdict != ""] if header.all_models else frame
    blocks = _blocks(survey, shown)
    scenarios = "; ".join(f"{name}: {catalogue.SCENARIOS[name]}" for name in header.scenarios)
    used = {mark_of(row) for row in shown.itertuples()}
    content = {
        "answer": found,
        "header": header,
        "method": _METHOD,
        "marks": [each for each in MARKS.values() if each in used],
        "matrix": [
            (model, [blocks.get((entrant, number)) for entrant in range(len(header.entrants))])
            for number, model in enumerate(header.models)
            if number in {each for _, each in blocks}
        ],
        "blocks": list(blocks.values()),
        "causes": _causes(frame),
        "bugs": [] if header.all_models else _bugs(frame),
        "other_scripts": _OTHER_SCRIPTS,
        "workarounds": _workarounds(header, frame),
        "account_titles": _ACCOUNTS,
        "accounts": row_accounts(survey, frame),
        "reasons": _reasons(frame) if header.all_models else [],
        "facts": _facts(survey),
    }
    with own_files.draft_for(folder) as draft:
        write_csv(frame, draft / "summary.csv", CSV_COLUMNS)
        _write_scripts(draft, survey, frame)
        plot = draw_plot(draft, header, frame, f"Scenarios. {scenarios}.")
        render(draft, content | {"plot": plot}, "survey-")
    return Report([found], outcome(survey, frame))


def further_files(header: records.Header) -> list[str]:
    """What a finished survey can have beside its pages and table."""
    pairs = product(header.entrants, enumerate(header.models))
    return [PLOT_FILE, *(f"scripts/{script_name(entrant, *model)}" for entrant, model in pairs)]


def _write_scripts(folder: Path, survey: records.Survey, frame: pd.DataFrame) -> None:
    for path, rows in frame[frame.script != ""].groupby("script"):
        task = min(rows.itertuples(), key=lambda row: row.verdict != "fail").task
        tiny, header = survey.tiny_of(task), survey.header
        assert tiny is not None
        entrant, model = header.entrants[task.entrant], header.models[task.model]
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(script(entrant, model, tiny, task.scenario, task.ranks), "utf-8")


def _blocks(survey: records.Survey, frame: pd.DataFrame) -> dict[tuple[int, int], dict[str, Any]]:
    """The cells of one framework and model."""
    blocks: dict[tuple[int, int], dict[str, Any]] = {}
    for row in frame.itertuples():
        tiny, key = survey.tiny_of(row.task), (row.task.entrant, row.task.model)
        block = blocks.setdefault(key, {"anchor": "cell-{}-{}".format(*key), "lines": []})
        block["title"] = f"{row.title}, {row.model}"
        if tiny and tiny.architecture != row.model:
            block["title"] += f" ({tiny.architecture})"
        block["script"] = block.get("script") or row.script
        error = "no step" if row.verdict == "fail" else ""
        worst = f"{row.worst_parameter}: {relative_error(row.worst_error)}"
        block["lines"].append(
            {
                "mark": mark_of(row),
                "scenario": row.scenario,
                "ranks": row.ranks,
                "verdict": row.cause or row.verdict or row.status,
                "error": relative_error(row.grad_error) or error,
                "worst": worst if row.verdict == "fail" and row.worst_parameter else "",
                "workaround": row.workaround,
                "mended": relative_error(row.workaround_error),
                "exact": f"{row.exact_verdict} {relative_error(row.exact_error)}".strip(),
                "note": row.note,
            }
        )
    for block in blocks.values():
        verdicts = dict.fromkeys(line["verdict"] for line in block["lines"])
        block["in_short"] = ", ".join(verdicts)
    return blocks


def _causes(frame: pd.DataFrame) -> list[list[str]]:
    groups = frame[frame.verdict == "fail"].groupby(["cause", "standing", "why"], sort=False)
    return [
        [cause, entrants(rows.title), standing, *_sizes(rows), f"{rows.note.iloc[0]} {why}"]
        for (cause, standing, why), rows in groups
    ]


def _sizes(rows: pd.DataFrame) -> list[str]:
    """Of the error, and of what survives clipping and Adam."""
    columns = (sorted(rows[name].dropna()) for name in ("grad_error", "surviving_error"))
    return [
        span([relative_error(size) if size else "none" for size in sizes]) if sizes else ""
        for sizes in columns
    ]


def _bugs(frame: pd.DataFrame) -> list[dict[str, str]]:
    """The first model that shows each. TRL has those of the Trainer that it is built on."""
    rows = frame[(frame.standing == BUG) & (frame.script != "")].drop_duplicates("why")
    return [
        {"title": f"{row.cause} in {row.title}: {row.model}, {row.scenario}", "script": row.script}
        for row in rows.itertuples()
    ]


def _workarounds(header: records.Header, frame: pd.DataFrame) -> list[dict[str, str]]:
    return [
        {
            "name": name,
            "text": f"{header.workarounds[name][0]} It mended {plural(len(rows), 'cell')} of "
            f"{entrants(rows.title)}, to an error of "
            f"{relative_error(rows.workaround_error.max())} at most.",
            "code": header.workarounds[name][1],
        }
        for name, rows in frame[frame.workaround != ""].groupby("workaround", sort=False)
    ]


def _reasons(frame: pd.DataFrame) -> list[tuple[str, str]]:
    groups = frame[frame.verdict == ""].groupby("note", sort=False).model
    return [(note, ", ".join(names.unique())) for note, names in groups]


def _facts(survey: records.Survey) -> list[tuple[str, str]]:
    header = survey.header
    took = "" if survey.seconds is None else f", took {survey.seconds:,.0f} s"
    return [
        ("Hardware", describe_hardware(header.environment)),
        ("Run", f"started {header.started}{took}"),
        *(
            (each.title, ", ".join(f"{name} {version}" for name, version in each.versions.items()))
            for each in header.entrants
        ),
    ]
