"""Any kind of results as rows that have names, and as facts about how they were taken."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accum_bench.peers import summary as peers_summary
from accum_bench.report.phrases import DEVICE_NAMES, describe_hardware, place, plural
from accum_bench.results import store
from accum_bench.results.schema import EpochTiming, Timing
from accum_bench.run.report.summary import summarize
from accum_bench.survey import records
from accum_bench.survey.table import table_of


@dataclass(frozen=True)
class Row:
    status: str
    verdict: str
    grad_error: float
    cause: str = ""
    was_checked: bool = False  # to the end, so an inconclusive verdict is due to its figures
    strategy: str = ""
    training: str = ""
    peak_mib: float = math.nan
    step_ms: float = math.nan
    work: tuple[object, ...] = ()  # the model and the data
    tokens: tuple[int, ...] = ()  # in each timed window
    group: tuple[object, ...] = ()  # shared by the rows that took turns in the same launches
    threads: int = 0
    seconds: dict[int, list[float]] = field(default_factory=dict)  # by launch and window
    yardsticks: dict[int, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Side:
    rows: dict[str, Row]
    facts: dict[str, str]
    sole_workload: str | None = None
    repeats: int = 0

    def without_workloads(self) -> "Side":
        prefix = f"{self.sole_workload}, "
        return replace(self, rows={n.removeprefix(prefix): row for n, row in self.rows.items()})


def side_of(folder: Path, kind: str) -> Side:
    if kind == "survey":
        return _of_a_survey(records.load(folder))
    results = store.load(folder)
    header, workloads = results.header, results.header.workloads
    frame = peers_summary.summarize(results) if kind == "peers" else summarize(results)
    timings = defaultdict(list)
    steps: list[Any] = sorted(results.of(Timing), key=lambda each: each.window)
    for timing in steps + results.of(EpochTiming):
        timings[timing.configuration].append(timing)
    rows = {}
    for index, (own, row) in enumerate(zip(header.configurations, frame.itertuples(), strict=True)):
        name = (
            f"{own.workload}, {own.strategy}{' with sync_each' if own.sync_each else ''}, "
            f"micro-batch {own.micro_batch} of {own.batch}, {place(own.ranks, own.parallel, 1)}, "
            f"{DEVICE_NAMES[own.device]}, {own.precision}"
        )
        rows[name] = _row(results, index, row, timings[index])
    nodes = f", {header.nodes} nodes" if header.nodes > 1 else ""
    facts = {
        "hardware": describe_hardware(header.environment) + nodes,
        "data": "; ".join(
            f"{each.data} ({each.data_sha256[:12]}), {plural(each.rows_used, 'row')} of "
            f"{plural(sum(each.lengths), 'token')}"
            for each in workloads
        ),
        "model": "; ".join(f"{each.model}, {each.parameters:,} parameters" for each in workloads),
        "software": ", ".join(f"{k} {v}" for k, v in sorted(header.environment.versions.items())),
    }
    return Side(rows, facts, workloads[0].name if len(workloads) == 1 else None, header.repeats)


def differences(old: Side, new: Side) -> dict[str, str]:
    return {
        name: f"the {name} differs. OLD: {fact}. NEW: {new.facts[name]}."
        for name, fact in old.facts.items()
        if fact != new.facts[name]
    }


def _row(results: store.Results, index: int, row: Any, timings: list[Any]) -> Row:
    own = results.header.configurations[index]
    workload = next(each for each in results.header.workloads if each.name == own.workload)
    figures = ("grad_error", "float64_error", "tolerance_used")
    judged = Row(
        row.status,
        row.verdict,
        row.grad_error,
        was_checked=not any(math.isnan(getattr(row, name, 0)) for name in figures),
        strategy=own.strategy,
        training=training if isinstance(training := getattr(row, "training", ""), str) else "",
        work=(workload.data_sha256, workload.parameters, workload.loss, workload.max_length),
    )
    if row.status != "ok":
        return judged
    if not row.launches:
        return replace(judged, status="unfinished")
    launches = {repeat: [e for e in timings if e.repeat == repeat] for repeat in row.seconds}
    is_run = results.header.kind == "run"
    return replace(
        judged,
        peak_mib=row.peak_mib,
        step_ms=row.step_ms,
        tokens=tuple(each.tokens for each in next(iter(launches.values()))),
        group=(own.workload, own.device, own.ranks, own.parallel),
        threads=timings[0].threads,
        seconds={
            repeat: [max(each.seconds_by_rank) if is_run else each.seconds for each in steps]
            for repeat, steps in launches.items()
        },
        yardsticks=row.yardsticks if is_run else {},
    )


def _of_a_survey(survey: records.Survey) -> Side:
    """A cell is the same after an upgrade. A second version of a framework keeps its number."""
    first: dict[str, str] = {}
    rows = {}
    for row in table_of(survey).itertuples():
        is_further = first.setdefault(row.framework, row.version) != row.version
        version = row.version if is_further else ""
        entrant = " ".join(filter(None, (row.framework, version, row.variant)))
        name = f"{entrant}, {row.model}, {row.scenario}, {plural(row.ranks, 'rank')}"
        was_checked = not math.isnan(row.grad_error)
        rows[name] = Row(row.status, row.verdict, row.grad_error, row.cause, was_checked)
    versions = dict.fromkeys(f"{each.framework} {each.version}" for each in survey.header.entrants)
    return Side(rows, {"software": ", ".join(versions)})
