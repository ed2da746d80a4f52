"""One row for each cell, also for those that never ran."""

import pandas as pd

from accum_bench.errors import ExitStatus
from accum_bench.frameworks.catalogue import FRAMEWORKS
from accum_bench.survey import catalogue
from accum_bench.survey.records import Cell, Survey, Task
from accum_bench.survey.scripts import script_name
from accum_bench.survey.triage import standing_of

CSV_COLUMNS = [
    *["framework", "version", "variant", "model", "head", "scenario", "ranks", "status", "verdict"],
    *["cause", "standing", "grad_error", "worst_parameter", "worst_error", "rows_dropped"],
    *["rows_repeated", "rows_carried", "workaround", "workaround_verdict", "workaround_error"],
    *["script", "note", "exact_verdict", "exact_error", "exact_note", "surviving_error"],
]
NOT_INSTALLED = "not installed"


def table_of(survey: Survey) -> pd.DataFrame:
    """Beyond the CSV's columns: the task, the entrant's title, and why it has its standing."""
    rows = [_row(survey, task) for task in survey.header.cells()]
    frame = pd.DataFrame(rows, columns=[*CSV_COLUMNS, "task", "title", "why"])
    texts = ["verdict", "cause", "standing", "worst_parameter", "workaround", "script", "why"]
    texts += ["exact_verdict", "exact_note"]
    frame[texts] = frame[texts].astype(object).fillna("")
    counts = dict.fromkeys(["rows_dropped", "rows_repeated", "rows_carried"], "Int64")
    errors = dict.fromkeys(["grad_error", "worst_error", "workaround_error", "exact_error"], float)
    errors["surviving_error"] = float
    return frame.astype(counts | errors)


def with_make_exact(frame: pd.DataFrame) -> pd.DataFrame:
    """The cells that were run again with it, as they then came out."""
    rows = frame[frame.exact_verdict != ""]
    return rows.assign(verdict=rows.exact_verdict, cause="")


def outcome(survey: Survey, frame: pd.DataFrame) -> tuple[ExitStatus, str]:
    """A wrong gradient is a result. Among all models, so is one that a framework cannot run."""
    broken = frame.status.isin(["crash", "timeout"])
    unjudged = (frame.verdict == "inconclusive") | (frame.status == "skipped")
    if survey.header.all_models and frame.verdict.any():
        return ExitStatus.DONE, ""
    for rows, status, what in (
        (broken, ExitStatus.LAUNCH_FAILED, "did not finish"),
        (unjudged, ExitStatus.INCONCLUSIVE, "could not be judged"),
    ):
        if rows.any():
            return status, f"{rows.sum()} of {len(rows)} cells {what}; see the report."
    return ExitStatus.DONE, ""


def row_accounts(survey: Survey, frame: pd.DataFrame) -> list[list[str]]:
    """For each entrant: a short last window, an odd number of rows, and running out of memory."""
    checks = {(t.entrant, t.scenario): survey.cells.get(t) for t in survey.header.row_checks()}
    lines = []
    for number, entrant in enumerate(survey.header.entrants):
        if entrant.missing or survey.header.all_models:
            continue
        own = frame[(frame.title == entrant.title) & (frame.scenario == "short_window")]
        short = next((survey.cells[each] for each in own[own.verdict != ""].task), None)
        retry = _after_the_retry(checks.get((number, catalogue.OUT_OF_MEMORY)))
        retries = FRAMEWORKS[entrant.framework].retries
        odd = _fates(checks.get((number, catalogue.ODD_ROWS)))
        lines.append([entrant.title, _fates(short), odd, retry if retries else "has no retry"])
    return lines


def _fates(cell: Cell | None) -> str:
    if cell is None or cell.dropped is None:
        return cell.explanation if cell else "not run"
    fates = {"dropped": cell.dropped, "repeated": cell.repeated, "carried over": cell.carried}
    return ", ".join(f"{n} {fate}" for fate, n in fates.items() if n) or "each row once"


def _after_the_retry(cell: Cell | None) -> str:
    if cell is None or cell.effective_batch is None:
        return cell.explanation if cell else "not run"
    asked = catalogue.OOM_MICRO_BATCH * catalogue.OOM_K
    return f"a step has {cell.effective_batch} rows of the {asked}"


def _row(survey: Survey, task: Task) -> dict[str, object]:
    entrant, model = survey.header.entrants[task.entrant], survey.header.models[task.model]
    row = {
        "framework": entrant.framework,
        "version": entrant.version,
        "variant": entrant.variant,
        "model": model.name,
        "head": model.head,
        "scenario": task.scenario,
        "ranks": task.ranks,
        "task": task,
        "title": entrant.title,
    }
    if entrant.missing:
        return row | {"status": NOT_INSTALLED, "note": f"pip install {' '.join(entrant.missing)}"}
    if model.obstacle:
        return row | {"status": "skipped", "note": model.obstacle}
    if (cell := survey.cells.get(task)) is None:
        return row | {"status": "unfinished", "note": "The survey was stopped before this cell."}
    if cell.verdict == "fail":
        row["standing"], row["why"] = standing_of(entrant, cell)
    if survey.tiny_of(task):
        row["script"] = f"scripts/{script_name(entrant, task.model, model)}"
    return row | {
        "status": cell.status,
        "verdict": cell.verdict,
        "cause": cell.cause,
        "grad_error": cell.error,
        "worst_parameter": cell.worst_parameter,
        "worst_error": cell.worst_error,
        "rows_dropped": cell.dropped,
        "rows_repeated": cell.repeated,
        "rows_carried": None if cell.dropped is None else cell.carried,
        "workaround": cell.workaround,
        "workaround_verdict": "pass" if cell.workaround else "",
        "workaround_error": cell.workaround_error,
        "note": cell.explanation,
        "surviving_error": cell.surviving_error,
        "exact_verdict": cell.exact_verdict,
        "exact_error": cell.exact_error,
        "exact_note": cell.exact_note,
    }
