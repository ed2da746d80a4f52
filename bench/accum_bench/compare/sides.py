"""Any kind of results as rows that have names, and as facts about how they were taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accum_bench import store
from accum_bench.peers.standings import standings
from accum_bench.report.summary import summarize
from accum_bench.report.wording import DEVICE_NAMES, describe_hardware, place, plural
from accum_bench.survey import records
from accum_bench.survey.table import table_of


@dataclass(frozen=True)
class Side:
    rows: dict[str, Any]
    facts: dict[str, str]
    sole_workload: str | None = None

    def without_workloads(self) -> "Side":
        prefix = f"{self.sole_workload}, "
        return replace(self, rows={n.removeprefix(prefix): row for n, row in self.rows.items()})


def side_of(folder: Path, kind: str) -> Side:
    if kind == "survey":
        return _of_a_survey(records.load(folder))
    results = store.load(folder)
    header, workloads = results.header, results.header.workloads
    frame = standings(results) if kind == "peers" else summarize(results)
    rows = {
        f"{own.workload}, {own.strategy}{' with sync_each' * own.sync_each}, micro-batch "
        f"{own.micro_batch} of {own.batch}, {place(own.ranks, own.parallel, 1)}, "
        f"{DEVICE_NAMES[own.device]}, {own.precision}": row
        for own, row in zip(header.configurations, frame.itertuples(), strict=True)
    }
    facts = {
        "hardware": describe_hardware(header.environment)
        + f", {header.nodes} nodes" * (header.nodes > 1),
        "data": "; ".join(
            f"{each.data} ({each.data_sha256[:12]}), {plural(each.rows_used, 'row')} of "
            f"{plural(sum(each.lengths), 'token')}"
            for each in workloads
        ),
        "model": "; ".join(f"{each.model}, {each.parameters:,} parameters" for each in workloads),
        "software": ", ".join(f"{k} {v}" for k, v in sorted(header.environment.versions.items())),
    }
    return Side(rows, facts, workloads[0].name if len(workloads) == 1 else None)


def differences(old: Side, new: Side) -> list[str]:
    return [
        f"the {name} differs. OLD: {fact}. NEW: {new.facts[name]}."
        for name, fact in old.facts.items()
        if fact != new.facts[name]
    ]


def _of_a_survey(survey: records.Survey) -> Side:
    """A cell is the same after an upgrade. A second version of a framework keeps its number."""
    first: dict[str, str] = {}
    rows = {}
    for row in table_of(survey).itertuples():
        is_further = first.setdefault(row.framework, row.version) != row.version
        entrant = " ".join(filter(None, (row.framework, row.version * is_further, row.variant)))
        rows[f"{entrant}, {row.model}, {row.scenario}, {plural(row.ranks, 'rank')}"] = row
    versions = dict.fromkeys(f"{each.framework} {each.version}" for each in survey.header.entrants)
    return Side(rows, {"software": ", ".join(versions)})
