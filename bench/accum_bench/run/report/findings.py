"""What a report opens with: the fastest correct configuration, and what the others showed."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from accum_bench.catalogue import FULL_BATCH, TUNED, entry_of
from accum_bench.report import phrases
from accum_bench.report.answer import Answer
from accum_bench.report.phrases import listing, number, plural, relative_error, setting, span
from accum_bench.results.schema import MatrixRate
from accum_bench.results.statistics import speed_up
from accum_bench.results.store import Results
from accum_bench.run.report.snippet import training_loop
from accum_bench.run.report.summary import SCENARIO
from accum_bench.run.report.traffic import traffic_findings

_PLAIN = "token_normalized"


def answers(results: Results, summary: pd.DataFrame) -> list[Answer]:
    workloads = {each.name: each for each in results.header.workloads}
    found = []
    for _, rows in summary[summary.timed].groupby(SCENARIO, sort=False):
        first = rows.iloc[0]
        workload, winner = workloads[first.workload], fastest_correct(rows)
        untimed = summary[
            ~summary.timed & (summary.workload == first.workload) & (summary.device == first.device)
        ]
        findings = [
            *_verdicts(rows, "text" if workload.loss == "causal_lm" else "workload"),
            *_gains(rows),
            *_useful_work(results, winner),
            *traffic_findings(rows),
            *_other_precisions(untimed),
            *_unfinished(rows),
        ]
        found.append(
            Answer(
                title=phrases.scenario_title(first),
                model=phrases.describe_model(workload),
                winner=None if winner is None else winner.name,
                headline=_headline(winner, rows),
                code=None if winner is None else training_loop(winner, workload),
                findings=findings,
            )
        )
    return found


def fastest_correct(rows: pd.DataFrame) -> Any:
    correct = _correct(rows)
    return None if correct.empty else correct.loc[correct.tokens_per_s.idxmax()]


def _correct(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows.status == "ok") & (rows.verdict == "pass")]


def _headline(winner: Any, rows: pd.DataFrame) -> str:
    if winner is None:
        return "No configuration was both measured and shown to be correct, so none wins."
    speed = phrases.with_interval(
        winner.tokens_per_s, winner.tokens_per_s_low, winner.tokens_per_s_high, f" {winner.unit}/s"
    )
    text = (
        f"Fastest correct: {setting(winner)} on {winner.place}, with {speed} and "
        f"a peak of {number(winner.peak_mib)} MiB on the {phrases.DEVICE_NAMES[winner.device]}."
    )
    if entry_of(winner.strategy).needs_equal_counts:
        text += f" It is exact only while {entry_of(winner.strategy).exact_when}."
    if winner.launches < 2:
        return f"{text} One launch gives no interval, so the order may be chance."
    second = fastest_correct(rows.drop(winner.name))
    if second is not None and not speed_up(winner.seconds, second.seconds).low > 1:
        text += f" There is no measurable difference to {setting(second)} on {second.place}."
    return text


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
    for how, names in wrong.items():
        yield f"Wrong on this {subject}: {listing(names)} ({how})."


def _gains(rows: pd.DataFrame) -> Iterator[str]:
    """Each side at its own best size, so that the rival is not a weak one."""
    for place, same_ranks in rows.sort_values("ranks", kind="stable").groupby("place", sort=False):
        best = {name: fastest_correct(own) for name, own in _by_strategy(same_ranks)}
        if (tuned := best.get(TUNED)) is None:
            continue
        for rival in (best.get(_PLAIN), best.get(FULL_BATCH)):
            if rival is None:
                continue
            gain = speed_up(tuned.seconds, rival.seconds)
            if math.isnan(gain.value):
                continue
            unclear = ", which is no measurable difference" if gain.low <= 1 <= gain.high else ""
            yield (
                f"On {place}, {setting(tuned)} runs at "
                f"{phrases.with_interval(*gain, '×')} the speed of {setting(rival)}{unclear}, in "
                f"{number(tuned.peak_mib / rival.peak_mib)}× its memory."
            )
    correct = _correct(rows)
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
    for status, own in rows[rows.status != "ok"].groupby("status"):
        yield f"Not measured ({status}): {plural(len(own), 'configuration')}; see the table."
    if count := ((rows.status == "ok") & (rows.verdict == "inconclusive")).sum():
        yield f"Inconclusive, so unable to win: {plural(count, 'configuration')}; see the table."


def _by_strategy(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [(str(name), own) for name, own in rows.groupby("strategy", sort=False)]
