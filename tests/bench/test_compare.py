import json
from itertools import permutations, product
from pathlib import Path

import pytest

from accum_bench import store
from accum_bench.cli.compare import compare_folders
from accum_bench.compare import compare
from accum_bench.errors import InputError
from tests.bench.test_report import failure
from tests.support.results import entry, write_results

REPORTS = Path(__file__).parents[2] / "reports"
STEADY = (1.0, 1.01, 0.99)


def edited(source, folder, edit):
    records = list(map(json.loads, (source / store.FILE_NAME).read_text("utf-8").splitlines()))
    lines = (json.dumps(record | (edit(record) or {})) + "\n" for record in records)
    folder.mkdir()
    (folder / store.FILE_NAME).write_text("".join(lines), "utf-8")
    return folder


@pytest.mark.parametrize(
    ("new", "status", "said"),
    [
        (entry("tuned", STEADY), 0, "no measurable difference."),
        (entry("tuned", (1.25, 1.26, 1.24)), 1, "(+25%)"),
        (entry("tuned", (1.05, 1.06, 1.04)), 0, "no measurable difference."),
        (entry("tuned", (0.8, 1.3, 2.0)), 0, "could go unseen"),
        (entry("tuned", (0.5, 0.5, 0.51)), 0, "Better"),
        (entry("tuned", (2.0,)), 0, "needs --repeats 2"),
        (entry("tuned", STEADY, error=0.4), 1, "pass -> fail"),
        (entry("tuned", STEADY, used=3), 1, "pass -> inconclusive"),
        (entry("tuned", STEADY, failure=failure("oom")), 1, "pass -> oom"),
    ],
)
def test_what_counts_as_worse(tmp_path, capsys, new, status, said):
    old = write_results(tmp_path / "old", [entry("tuned", STEADY)])
    assert compare_folders(old, write_results(tmp_path / "new", [new]), 10) == status
    assert said in "".join(capsys.readouterr())


def test_memory_that_grew(tmp_path):
    old = write_results(tmp_path / "old", [entry("tuned")])
    new = edited(old, tmp_path / "new", lambda _: {"allocated_by_rank": [2**20 * 5 // 4]})
    assert "1.00 -> 1.25 MiB" in compare(old, new, 0.1).worse[0]
    assert not compare(old, new, 0.3).worse


def test_a_slower_machine_is_not_slower_code(tmp_path):
    def run(name, seconds, yardstick):
        source = write_results(tmp_path / f"bare-{name}", [entry("tuned", [seconds] * 3)])
        return edited(source, tmp_path / name, lambda _: {"yardstick_seconds": yardstick})

    old = run("old", 1.0, 1.0)
    assert not compare(old, run("busy", 1.3, 1.3), 0.1).worse
    assert compare(old, run("slow", 1.3, 1.0), 0.1).worse
    assert "+34% at the same speed" in compare(old, run("masked", 1.07, 0.8), 0.1).worse[0]
    assert not compare(old, run("idle", 1.0, 0.7), 0.1).worse


def test_other_hardware_and_data_are_warned_of(tmp_path):
    old = write_results(tmp_path / "old", [entry("tuned")])
    other = write_results(tmp_path / "other", [entry("tuned")], "other text")
    environment = store.first_line(old)["environment"] | {"cores": 64}
    new = edited(other, tmp_path / "new", lambda _: {"environment": environment})
    warnings = " ".join(compare(old, new, 0.1).warnings)
    assert "hardware differs" in warnings
    assert "data differs" in warnings


def test_a_cell_that_fails_after_an_upgrade(tmp_path):
    def edit(record):
        if record["kind"] == "survey":
            record["entrants"][0]["versions"]["transformers"] = "9.0"
        if record.get("task") == {"entrant": 0, "model": 0, "scenario": "ragged", "ranks": 2}:
            return {"verdict": "fail", "cause": "mean_of_means", "error": 0.4}
        return None

    (worse,) = compare(
        REPORTS / "survey", edited(REPORTS / "survey", tmp_path / "a", edit), 0
    ).worse
    assert worse == "transformers, llama, ragged, 2 ranks: pass -> fail (mean_of_means, 40%)"


def test_results_of_other_commands_are_refused():
    with pytest.raises(InputError, match="OLD is from accum-bench survey, and NEW from peers"):
        compare(REPORTS / "survey", REPORTS / "peers", 0.1)


def stored_runs(report, kind):
    return sorted(REPORTS.glob(f"{report}/runs/*-{kind}"))


@pytest.mark.parametrize("report", ["false-alarms", "false-alarms-8"])
def test_real_runs_raise_no_alarm(report):
    pairs = permutations(stored_runs(report, "same")[-5:], 2)
    alarms = [bool(compare(*pair, 0.1).worse) for pair in pairs]
    assert (len(alarms), sum(alarms) <= 1) == (20, True)


def test_eight_launches_find_a_planted_slowdown():
    pairs = product(*(stored_runs("false-alarms-8", kind) for kind in ("same", "slow")))
    found = [any("planted" in line for line in compare(*pair, 0.1).worse) for pair in pairs]
    assert (len(found), sum(found) >= 0.9 * len(found)) == (27, True)
