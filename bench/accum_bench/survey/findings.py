"""What the survey's report opens with, for each framework: what is wrong, and what is right."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import pandas as pd

from accum_bench.report.answer import Answer
from accum_bench.report.phrases import listing, plural, relative_error, span
from accum_bench.survey.records import Header
from accum_bench.survey.table import NOT_INSTALLED
from accum_bench.survey.triage import BUG

_MOST_NAMES = 8


def answer(header: Header, frame: pd.DataFrame) -> Answer:
    judged, failed = (frame[frame.verdict.isin(each)] for each in (["pass", "fail"], ["fail"]))
    headline = "No cell got a verdict."
    if len(judged):
        headline = (
            f"{len(failed):,} of {plural(len(judged), 'cell')} with a verdict differ from the full "
            "batch."
        )
    if len(failed):
        mended, bugs = (failed.workaround != "").sum(), (failed.standing == BUG).sum()
        headline += (
            f" Of those, {bugs:,} are due to bugs, and {mended:,} have a work-around that passed."
        )
    alike = defaultdict(list)
    for title, rows in frame.groupby("title", sort=False):
        alike[rows.framework.iloc[0], " ".join(_sentences(rows))].append(title)
    return Answer(
        title=f"Survey of {header.started[:10]}",
        model="",
        winner=None,
        headline=headline,
        code=None,
        findings=[
            *_of_make_exact(frame[frame.exact_verdict != ""]),
            *(f"{entrants(titles)}: {text}" for (_, text), titles in alike.items()),
        ],
    )


def _of_make_exact(rows: pd.DataFrame) -> Iterator[str]:
    if rows.empty:
        return
    passed, was_wrong = rows.exact_verdict == "pass", rows.verdict == "fail"
    text = (
        f"With accum_impls.make_exact(trainer), {(passed & was_wrong).sum():,} of "
        f"{plural(was_wrong.sum(), 'wrong cell')} and {(passed & ~was_wrong).sum():,} of the "
        f"{(~was_wrong).sum():,} others equal the full batch in {entrants(rows.title)}."
    )
    refused = rows[rows.exact_verdict == "refused"]
    causes = refused.exact_note.str.replace(r"^The layer \S+", "A layer", regex=True)
    for note, own in refused.groupby(causes, sort=False):
        text += f" It refuses {_names(list(own.model.unique()))}: {note}"
    if (wrong := rows[rows.exact_verdict == "fail"]).size:
        text += f" It is wrong for {_names(list(wrong.model.unique()))}."
    yield text


def entrants(titles: Iterable[str]) -> str:
    """Variants of one framework are named together."""
    stages = defaultdict(list)
    for title in dict.fromkeys(titles):
        name, _, stage = title.partition(" ZeRO ")
        stages[name].append(stage)
    return listing(
        [f"{name} (ZeRO {', '.join(s)})" if any(s) else name for name, s in stages.items()]
    )


def _sentences(rows: pd.DataFrame) -> Iterator[str]:
    if rows.status.iloc[0] == NOT_INSTALLED:
        yield f"not installed. To add it, run: {rows.note.iloc[0]}"
        return
    right = rows.groupby("model", sort=False).verdict.agg(lambda each: set(each) == {"pass"})
    apart = rows[rows.cause != "batch_coupled"].groupby("scenario", sort=False).verdict
    scenarios = apart.agg(lambda each: set(each) == {"pass"})
    if right.any():
        yield f"right throughout for {_names(list(right.index[right]))}."
    elif scenarios.any():
        proviso = ", unless rows interact" if (rows.cause == "batch_coupled").any() else ""
        yield f"right in {listing(list(scenarios.index[scenarios]))}{proviso}."
    for (cause, standing), own in rows[rows.verdict == "fail"].groupby(
        ["cause", "standing"], sort=False
    ):
        errors = [relative_error(each) for each in sorted(own.grad_error.dropna())]
        size = f"off by {span(errors)}" if errors else "no step"
        where = list(own.scenario.unique())
        only = f" in {listing(where)}" if len(where) < rows.scenario.nunique() else ""
        yield f"{cause} ({standing}; {size}) for {_names(list(own.model.unique()))}{only}."
    others = rows[~rows.verdict.isin(["pass", "fail"])]
    for status, own in others.groupby(others.status.replace("ok", "inconclusive")):
        names = list(own.model.unique())
        reason = f": {own.note.iloc[0].rstrip('.')}" if own.note.nunique() == 1 else ""
        yield f"No verdict ({status}) for {_names(names)}{reason}."


def _names(names: list[str]) -> str:
    return listing(names) if len(names) < _MOST_NAMES else plural(len(names), "model")
