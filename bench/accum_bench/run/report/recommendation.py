"""Which configuration to use, and the sentence that a report opens with."""

from typing import Any, NamedTuple

import pandas as pd

from accum_bench.catalogue import FULL_BATCH, entry_of
from accum_bench.report.phrases import DEVICE_NAMES, MIB, amount, number, setting, with_interval
from accum_bench.results.statistics import speed_up

_ALWAYS_EXACT = "token_normalized"
_MARGIN = " Longer rows and dropout take more memory; accum-bench plan allows for both."


class Recommendation(NamedTuple):
    """Its configurations are rows of the summary."""

    headline: str
    winner: Any = None
    shown: Any = None  # in the lines to copy
    fallback: Any = None  # for when the full batch has won and no longer fits


def recommend(rows: pd.DataFrame, memory_limit: int | None) -> Recommendation:
    if not rows.timed.any():
        return _without_times(rows)
    correct = correct_rows(rows)
    if correct.empty:
        return Recommendation(
            "No configuration was both measured and shown to be correct, so none wins."
        )
    fitting = correct if memory_limit is None else correct[correct.needed_mib * MIB <= memory_limit]
    within = "" if memory_limit is None else f" within {amount(memory_limit)}"
    if (winner := fastest_correct(fitting)) is None:
        least = correct.loc[correct.needed_mib.idxmin()]
        smaller = "a smaller --micro-batch" if least.micro_batch > 1 else "--parallel fsdp2"
        return Recommendation(
            f"No correct configuration stays{within}. The smallest is {_in_full(least)}. "
            f"Try {smaller}, or shorter rows."
        )
    text = f"Fastest correct{within}: {_in_full(winner)}."
    text += _condition(winner) + _doubt(winner, fitting)
    margin = "" if memory_limit is None else _MARGIN
    if winner.strategy != FULL_BATCH:
        return Recommendation(text + margin, winner, _exact_on_any_split(winner))
    smaller_ones = fitting[(fitting.needed_mib < winner.needed_mib) & (fitting.k > 1)]
    if (fallback := fastest_correct(smaller_ones)) is None:
        then = "No correct split that was measured needs less memory; try a smaller --micro-batch."
    else:
        then = (
            f"Once the full batch no longer fits, use {_in_full(fallback)}.{_condition(fallback)}"
        )
        fallback = _exact_on_any_split(fallback)
    text = f"No accumulation is needed. {text} {then}{margin}"
    return Recommendation(text, winner, winner, fallback)


def correct_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows.status == "ok") & (rows.verdict == "pass")]


def fastest_correct(rows: pd.DataFrame) -> Any:
    correct = correct_rows(rows)
    return None if correct.empty else correct.loc[correct.tokens_per_s.idxmax()]


def _condition(row: Any) -> str:
    if not (entry := entry_of(row.strategy)).needs_equal_counts:
        return ""
    return f" It is exact only while {entry.exact_when}, so the lines to copy use {_ALWAYS_EXACT}."


def _exact_on_any_split(row: Any) -> Any:
    """Counts that were equal here need not be in a user's loop, as in an epoch's last batch."""
    if not entry_of(row.strategy).needs_equal_counts:
        return row
    row = row.copy()
    row["strategy"], row["sync_each"] = _ALWAYS_EXACT, row.sync == "each"
    return row


def _in_full(row: Any) -> str:
    speed = with_interval(
        row.tokens_per_s, row.tokens_per_s_low, row.tokens_per_s_high, f" {row.unit}/s"
    )
    reserve = "" if pd.isna(row.reserved_mib) else f" ({number(row.reserved_mib)} reserved)"
    return (
        f"{setting(row)} on {row.place}, with {speed} and a peak of {number(row.peak_mib)} MiB"
        f"{reserve} on the {DEVICE_NAMES[row.device]}"
    )


def _doubt(winner: Any, rows: pd.DataFrame) -> str:
    if winner.launches < 2:
        return " One launch gives no interval, so the order may be chance."
    others = rows.drop(winner.name)
    whole = fastest_correct(others[others.strategy == FULL_BATCH])
    for rival in (whole, fastest_correct(others)):
        if rival is not None and not speed_up(winner.seconds, rival.seconds).low > 1:
            is_news = rival is whole and winner.strategy != FULL_BATCH
            then = ", so no accumulation is needed while that fits" if is_news else ""
            return f" There is no measurable difference to {setting(rival)} on {rival.place}{then}."
    return ""


def _without_times(rows: pd.DataFrame) -> Recommendation:
    passed = rows[(rows.status == "verified") & (rows.verdict == "pass")]
    passed = passed[[not entry_of(name).needs_equal_counts for name in passed.strategy]]
    if passed.empty:
        return Recommendation("Nothing was timed, so none wins.")
    shown = passed.loc[passed.k.idxmax()]
    return Recommendation(
        f"Nothing was timed, so none wins. The lines to copy are for {setting(shown)} on "
        f"{shown.place}, which is correct.",
        shown=shown,
    )
