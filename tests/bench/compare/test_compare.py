import json
import re
from collections import Counter
from itertools import pairwise, permutations, product

import pytest

from accum_bench.compare import compare
from accum_bench.compare.command import compare_folders
from accum_bench.errors import InputError
from accum_bench.results import store
from accum_bench.results.schema import EpochCheck
from tests import ROOT
from tests.bench.run.test_report import failure
from tests.support.results import entry, write_results

REPORTS = ROOT / "reports"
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
        (entry("tuned", STEADY), 0, "nothing is worse by more than"),
        (entry("tuned", (1.25, 1.26, 1.24)), 1, "(+25%)"),
        (entry("tuned", (1.05, 1.06, 1.04)), 0, "nothing is worse by more than"),
        (entry("tuned", (0.8, 1.3, 2.0)), 3, "neither shown nor ruled out"),
        (entry("tuned", (1.0, 1.01)), 3, "2 of its launches"),
        (entry("tuned", ()), 3, "pass -> unfinished"),
        (entry("tuned", (0.5, 0.5, 0.51)), 0, "Better"),
        (entry("tuned", (2.0,)), 3, "--repeats 2 or more"),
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
    assert compare(old, run("a little busy", 1.15, 1.15), 0.1).status == 0
    assert compare(old, run("busy", 1.3, 1.3), 0.1).status == 3
    assert compare(old, run("slow", 1.3, 1.0), 0.1).worse
    assert "+34% at the same speed" in compare(old, run("masked", 1.07, 0.8), 0.1).worse[0]
    assert compare(old, run("idle", 1.0, 0.7), 0.1).status == 3


def test_other_hardware_and_data_are_warned_of(tmp_path):
    old = write_results(tmp_path / "old", [entry("tuned")])
    other = write_results(tmp_path / "other", [entry("tuned")], "other text")
    environment = store.first_line(old)["environment"] | {"cores": 64}
    new = edited(other, tmp_path / "new", lambda _: {"environment": environment})
    warnings = " ".join(compare(old, new, 0.1).warnings)
    assert "hardware differs" in warnings
    assert "data differs" in warnings


def reasons(old, new):
    changes = compare(old, new, 0.1)
    assert changes.status == 3
    return " ".join(changes.unjudged)


def without(source, folder, is_dropped):
    lines = (source / store.FILE_NAME).read_text("utf-8").splitlines(keepends=True)
    folder.mkdir()
    kept = (line for line in lines if not is_dropped(json.loads(line)))
    (folder / store.FILE_NAME).write_text("".join(kept), "utf-8")
    return folder


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda r: "environment" in r and r["environment"].update(cores=64), "one machine"),
        (lambda r: {"threads": 8}, "one machine"),
        (lambda r: {"tokens": 7}, "other rows"),
        (lambda r: "workloads" in r and r["workloads"][0].update(parameters=7), "another model"),
        (lambda r: "workloads" in r and r["workloads"][0].update(data_sha256="1"), "other rows"),
        (lambda r: "workloads" in r and r["configurations"][0].update(timed=False), "NEW lacks"),
    ],
)
def test_runs_that_are_not_alike_do_not_pass(tmp_path, edit, said):
    old = write_results(tmp_path / "old", [entry("tuned")])
    assert said in reasons(old, edited(old, tmp_path / "new", edit))


def test_what_new_lacks_does_not_pass_or_hide_a_regression(tmp_path):
    both = write_results(tmp_path / "both", [entry("tuned"), entry("naive")])
    one = write_results(tmp_path / "one", [entry("tuned")])
    assert "NEW lacks" in reasons(both, one)
    assert compare(one, both, 0.1).status == 0
    wrong = write_results(tmp_path / "wrong", [entry("tuned", error=0.4)])
    assert compare(both, wrong, 0.1).status == 1


@pytest.mark.parametrize("error", [1e-16, 0.4])
def test_a_lost_verdict_does_not_pass(tmp_path, error):
    old = write_results(tmp_path / "old", [entry("tuned", error=error)])
    new = without(old, tmp_path / "new", lambda record: record["kind"] == "logic")
    assert "no verdict" in reasons(old, new)
    assert "no verdict" in reasons(new, new)


def test_nothing_to_hold_new_against_does_not_pass(tmp_path):
    new = write_results(tmp_path / "new", [entry("tuned")])
    old = without(new, tmp_path / "old", lambda record: record["kind"] == "memory")
    assert "OLD did not finish" in reasons(old, new)
    broken = write_results(tmp_path / "broken", [entry("tuned", failure=failure("crash"))])
    assert "in either run" in reasons(broken, broken)


def three(folder, *factors):
    """With launches that differ far more than the configurations of one launch do."""
    moods = [(1.0, 1.08, 0.93), (1.01, 1.07, 0.93), (0.99, 1.08, 0.94)]
    own = zip(("naive", "tuned", "fused"), moods, factors, strict=True)
    return write_results(folder, [entry(name, [f * s for s in mood]) for name, mood, f in own])


def test_the_other_configurations_show_the_machines_mood(tmp_path):
    old = three(tmp_path / "old", 1, 1, 1)
    (worse,) = compare(old, three(tmp_path / "one", 1, 1.25, 1), 0.1).worse
    assert worse.startswith("tuned")
    assert compare(old, three(tmp_path / "all", 1.25, 1.25, 1.25), 0.1).status == 3
    assert not compare(old, three(tmp_path / "others", 0.7, 1, 0.7), 0.1).worse


def test_the_advised_repeats_settle_it(tmp_path):
    def run(name, repeats):
        seconds = [(1.0, 1.12, 0.89)[repeat % 3] for repeat in range(repeats)]
        bare = write_results(tmp_path / f"bare-{name}", [entry("tuned", seconds)])
        return edited(bare, tmp_path / name, lambda _: {"yardstick_seconds": 1.0})

    few = run("few", 3)
    repeats = int(re.search(r"--repeats (\d+)", reasons(few, few))[1])
    many = run("many", repeats)
    assert compare(many, many, 0.1).status == 0


def test_another_build_may_slow_the_yardstick_too(tmp_path):
    bare = write_results(tmp_path / "bare", [entry("tuned", (1.0, 1.03, 0.97))])
    old = edited(bare, tmp_path / "old", lambda _: {"yardstick_seconds": 1.0})

    def slower(record):
        seconds = [1.18 * each for each in record.get("seconds_by_rank", [])]
        return {"seconds_by_rank": seconds, "yardstick_seconds": 1.18}

    busy = edited(old, tmp_path / "busy", slower)
    assert compare(old, busy, 0.1).status == 0
    environment = store.first_line(old)["environment"] | {"versions": {"torch": "3"}}
    upgraded = edited(busy, tmp_path / "upgraded", lambda _: {"environment": environment})
    assert compare(old, upgraded, 0.1).status == 3


@pytest.mark.parametrize("report", ["smollm2-cpu", "gpu", "peers"])
def test_a_slowdown_of_everything_without_a_yardstick_does_not_pass(tmp_path, report):
    def slower(record):
        if record["kind"] == "epoch_timing":
            return {"seconds": 1.25 * record["seconds"]}
        return {"seconds_by_rank": [1.25 * each for each in record.get("seconds_by_rank", [])]}

    old = REPORTS / report
    assert not compare(old, old, 0.1).worse
    assert compare(old, edited(old, tmp_path / "new", slower), 0.1).status in (1, 3)


def test_a_size_that_peers_dropped_is_held_against_the_one_it_kept(tmp_path):
    old = REPORTS / "peers"
    sizes = store.load(old).header.configurations
    checked = [each.configuration for each in store.load(old).of(EpochCheck)]
    index = next(n for n in checked if sizes[n].micro_batch != sizes[0].micro_batch)
    own = {n for n, each in enumerate(sizes) if each.strategy == sizes[index].strategy}
    dropped = without(
        old, tmp_path / "dropped", lambda r: r.get("configuration") == index and r.get("repeat", 1)
    )

    def slower(record):
        is_own = record["kind"] == "epoch_timing" and record["configuration"] in own
        return is_own and {"seconds": 2 * record["seconds"]}

    worse = compare(old, edited(dropped, tmp_path / "new", slower), 0.1).worse
    assert any(f"micro-batch {sizes[index].micro_batch} of" in line for line in worse)


def test_cells_that_a_survey_did_not_reach_do_not_pass(tmp_path):
    old = REPORTS / "survey"
    new = without(old, tmp_path / "new", lambda record: record.get("task", {}).get("model") == 1)
    assert "NEW did not finish" in reasons(old, new)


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
    return sorted(REPORTS.glob(f"studies/{report}/runs/*-{kind}"))


@pytest.mark.parametrize("report", ["false-alarms", "false-alarms-8"])
def test_real_runs_raise_no_alarm(report):
    pairs = permutations(stored_runs(report, "same")[-5:], 2)
    alarms = [bool(compare(*pair, 0.1).worse) for pair in pairs]
    assert (len(alarms), sum(alarms) <= 1) == (20, True)


def test_the_default_launches_find_a_planted_slowdown_or_cannot_tell():
    pairs = product(*(stored_runs("false-alarms", kind) for kind in ("same", "slow")))
    changes = [compare(*pair, 0.1) for pair in pairs]
    assert (len(changes), {each.status for each in changes}) == (48, {1, 3})
    found = [any("planted" in line for line in each.worse) for each in changes]
    assert all(found[:4])
    assert sum(found[:20]) >= 18


def test_eight_launches_find_a_planted_slowdown():
    pairs = product(*(stored_runs("false-alarms-8", kind) for kind in ("same", "slow")))
    found = [any("planted" in line for line in compare(*pair, 0.1).worse) for pair in pairs]
    assert (len(found), sum(found) >= 0.9 * len(found)) == (27, True)


def test_held_out_runs_are_mostly_decided_and_no_slowdown_passes():
    same, slow = (stored_runs("false-alarms-held-out", kind) for kind in ("same", "slow"))
    slowed = Counter(compare(*pair, 0.1).status for pair in product(same, slow))
    assert (slowed.total(), slowed[1] >= 0.9 * 48, slowed[0]) == (48, True, 0)
    unchanged = Counter(compare(*pair, 0.1).status for pair in pairwise(same))
    assert (unchanged[0] > unchanged[3], unchanged[1]) == (True, 0)
