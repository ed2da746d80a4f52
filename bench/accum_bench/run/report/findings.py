"""What the configurations showed, in a few sentences."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from accum_bench.catalogue import FULL_BATCH, TUNED
from accum_bench.report import phrases
from accum_bench.report.phrases import listing, number, plural, relative_error, setting, span
from accum_bench.results.schema import MatrixRate
from accum_bench.results.statistics import speed_up
from accum_bench.results.store import Results
from accum_bench.run.report.recommendation import correct_rows, fastest_correct
from accum_bench.run.report.summary import SCENARIO
from accum_bench.run.report.traffic import traffic_findings

_PLAIN = "token_normalized"
_MOST_FINDINGS = 5


def findings_of(
    results: Results, summary: pd.DataFrame, rows: pd.DataFrame, winner: Any
) -> list[str]:
    """The weightiest first. What is left off can be read from the table."""
    first = rows.iloc[0]
    workload = next(each for each in results.header.workloads if each.name == first.workload)
    is_alike = (summary.workload == first.workload) & (summary.device == first.device)
    untimed = summary[~summary.timed & is_alike & first.timed]
    topics = [
        _verdicts(rows, "text" if workload.loss == "causal_lm" else "workload"),
        _unfinished(rows),
        _gains(rows if winner is None else rows[rows.place == winner.place]),
        _losses(rows),
        *([each] for each in traffic_findings(rows)),
        _other_precisions(untimed),
        _useful_work(results, winner),
    ]
    return [text for sentences in topics if (text := " ".join(sentences))][:_MOST_FINDINGS]


def _verdicts(rows: pd.DataFrame, subject: str) -> Iterator[str]:
    judged = rows[rows.verdict != "inconclusive"]
    always = [name for name, own in _by_strategy(judged) if (own.verdict == "pass").all()]
    if always:
        worst = relative_error(judged[judged.strategy.isin(always)].grad_error.max())
        yield f"Equal to the full batch: {listing(always)} (off by {worst} at most)."
    wrong: dict[str, list[str]] = {}
    for name, own in _by_strategy(judged):
        if len(failed := own[own.verdict == "fail"]):
            errors = span([relative_error(each) for each in sorted(failed.float64_error)])
            where = f"{len(failed)} of {plural(len(own), 'configuration')}"
            wrong.setdefault(f"gradient off by {errors}, in {where}", []).append(name)
    if wrong:
        groups = "; ".join(f"{listing(names)} ({how})" for how, names in wrong.items())
        yield f"Wrong on this {subject}: {groups}."


def _gains(rows: pd.DataFrame) -> Iterator[str]:
    """Each side at its own best size, so that the rival is not a weak one."""
    for place, same_ranks in rows.sort_values("ranks", kind="stable").groupby("place", sort=False):
        best = {name: fastest_correct(own) for name, own in _by_strategy(same_ranks)}
        if (tuned := best.get(TUNED)) is None:
            continue
        against = []
        for rival in (best.get(_PLAIN), best.get(FULL_BATCH)):
            if rival is None:
                continue
            gain = speed_up(tuned.seconds, rival.seconds)
            if math.isnan(gain.value):
                continue
            unclear = ", which is no measurable difference" if gain.low <= 1 <= gain.high else ""
            against.append(
                f"{phrases.with_interval(*gain, '×')} the speed of {setting(rival)}{unclear}, in "
                f"{number(tuned.peak_mib / rival.peak_mib)}× its memory"
            )
        if against:
            yield f"On {place}, {setting(tuned)} runs at {', and at '.join(against)}."


def _losses(rows: pd.DataFrame) -> Iterator[str]:
    correct = correct_rows(rows)
    pairs = correct[correct.strategy == TUNED].merge(
        correct[correct.strategy == _PLAIN],
        on=["place", "sync_each", "micro_batch"],
        suffixes=("", "_plain"),
    )
    behind = pairs[pairs.step_ms > pairs.step_ms_plain]
    in_noise = [
        e.Index for e in behind.itertuples() if not speed_up(e.seconds, e.seconds_plain).high < 1
    ]
    for what, lost in (
        ("is slower", behind.drop(in_noise)),
        ("is no faster", behind.loc[in_noise]),
        ("needs more memory", pairs[pairs.peak_mib > pairs.peak_mib_plain]),
    ):
        if len(lost):
            places = list(dict.fromkeys(f"{e.micro_batch} on {e.place}" for e in lost.itertuples()))
            yield f"{TUNED} {what} than {_PLAIN} at micro-batch {listing(places)}."


def _useful_work(results: Results, winner: Any) -> Iterator[str]:
    for rate in results.of(MatrixRate) if winner is not None else ():
        if all(getattr(rate, name) == winner[name] for name in SCENARIO):
            yield (
                f"This {phrases.DEVICE_NAMES[rate.device]} multiplies {rate.precision} matrices at "
                f"{number(rate.matmul_flops_per_s / 1e9)} GFLOP/s at best. The winner's useful "
                "work, without padding or the logits of prompts, runs at "
                f"{winner.useful_share:.0%} of that."
            )


def _other_precisions(untimed: pd.DataFrame) -> Iterator[str]:
    for precision, rows in untimed.groupby("precision", sort=False):
        groups: dict[str, list[str]] = {}
        for name, own in _by_strategy(rows):
            groups.setdefault(" or ".join(sorted(set(own.verdict))), []).append(name)
        verdicts = "; ".join(f"{verdict} for {listing(names)}" for verdict, names in groups.items())
        scaler = " with a GradScaler" if precision == "fp16" else ""
        yield f"Verified but not timed in {precision}{scaler}: {verdicts}."


def _unfinished(rows: pd.DataFrame) -> Iterator[str]:
    for status, own in rows[~rows.status.isin(["ok", "verified"])].groupby("status"):
        yield f"Not measured ({status}): {plural(len(own), 'configuration')}; see the table."
    if count := (rows.status.isin(["ok", "verified"]) & (rows.verdict == "inconclusive")).sum():
        yield f"Inconclusive, so unable to win: {plural(count, 'configuration')}; see the table."


def _by_strategy(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [(str(name), own) for name, own in rows.groupby("strategy", sort=False)]
