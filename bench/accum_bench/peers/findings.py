"""What the peers' report opens with."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from accum_bench.peers.entrants import LEVERS, PLAIN, TUNED, TUNED_TRAINER
from accum_bench.peers.summary import fastest
from accum_bench.report import phrases
from accum_bench.report.answer import Answer
from accum_bench.report.phrases import listing, number, relative_error, with_interval
from accum_bench.results.schema import Ceiling
from accum_bench.results.statistics import speed_up
from accum_bench.results.store import Results


def answer(results: Results, frame: pd.DataFrame) -> Answer:
    (workload,), at_limit = results.header.workloads, frame[frame.at_limit]
    limit = int(at_limit.micro_batch.iloc[0])
    tuned = fastest(at_limit[(at_limit.strategy == TUNED) & (at_limit.verdict == "pass")])
    peer = fastest(at_limit[at_limit.is_peer])
    headline = f"There is no comparison: it needs a peer that finished, and {TUNED} with a pass."
    if tuned is not None and peer is not None:
        headline = (
            f"At a limit of {phrases.plural(limit, 'row')} or {limit * workload.max_length:,} "
            f"tokens, {TUNED} {_against(tuned, peer, 'the fastest peer, ' + peer.strategy)}."
        )
    winner = fastest(frame[frame.verdict == "pass"])
    return Answer(
        title=phrases.scenario_title(frame.iloc[0]),
        model=phrases.describe_model(workload),
        winner=None if winner is None else winner.name,
        headline=headline,
        code=None,
        findings=[
            *_own_best_sizes(frame),
            *_inside_trainer(at_limit, tuned),
            *_verdicts(frame),
            *_levers(at_limit),
            *_useful_work(results, [each for each in (tuned, peer) if each is not None]),
        ],
    )


def _against(row: Any, rival: Any, name: str) -> str:
    gain = speed_up(row.seconds, rival.seconds)
    unclear = " (no measurable difference)" if gain.low <= 1 <= gain.high else ""
    growth = row.resident_mib / rival.resident_mib if rival.resident_mib > 0 else None
    return (
        f"runs at {with_interval(*gain, '×')} the speed of {name}{unclear}, with "
        f"{number(row.peak_mib / rival.peak_mib)}× its tensors"
    ) + ("" if growth is None else f" and {number(growth)}× its growth of the resident set")


def _own_best_sizes(frame: pd.DataFrame) -> Iterator[str]:
    tuned = fastest(frame[(frame.strategy == TUNED) & (frame.verdict == "pass")])
    peer = fastest(frame[frame.is_peer])
    if tuned is not None and peer is not None and not frame.at_limit.all():
        sizes = listing([str(each) for each in sorted(set(frame.micro_batch))])
        yield (
            f"With each at its best size of {sizes}, {phrases.setting(tuned)} "
            f"{_against(tuned, peer, phrases.setting(peer))}."
        )


def _inside_trainer(at_limit: pd.DataFrame, tuned: Any) -> Iterator[str]:
    inside = fastest(at_limit[(at_limit.strategy == TUNED_TRAINER) & (at_limit.verdict == "pass")])
    if inside is not None and tuned is not None:
        name = f"{TUNED} in a plain loop"
        yield f"With make_exact(trainer, tuned=True), Trainer {_against(inside, tuned, name)}."


def _verdicts(frame: pd.DataFrame) -> Iterator[str]:
    failed, passed = (frame[frame.verdict == each] for each in ("fail", "pass"))
    if len(right := passed[~passed.strategy.isin(failed.strategy)]):
        worst = relative_error(right.grad_error.max())
        names = listing(list(right.strategy.unique()))
        yield f"Equal to the full batch: {names} (off by {worst} at most)."
    for name, own in failed.groupby("strategy", sort=False):
        errors = phrases.span([relative_error(each) for each in sorted(own.grad_error)])
        yield f"Wrong on this text: {name} (gradient off by {errors})."
    for status, own in frame[~frame.status.isin(["ok", "screened"])].groupby("status"):
        yield f"Not measured ({status}): {listing(list(own.strategy.unique()))}; see the table."


def _levers(at_limit: pd.DataFrame) -> Iterator[str]:
    ours = at_limit[(at_limit.status == "ok") & at_limit.strategy.isin(LEVERS)]
    plain, others = fastest(ours[ours.strategy == PLAIN]), ours[ours.strategy != PLAIN]
    if plain is not None and len(others):
        gains = [
            f"{row.strategy} {with_interval(*speed_up(row.seconds, plain.seconds), '×')}"
            for row in others.itertuples()
        ]
        yield f"Speed against {PLAIN}, which has no lever: {listing(gains)}."


def _useful_work(results: Results, rows: list[Any]) -> Iterator[str]:
    for ceiling in results.of(Ceiling) if rows else ():
        rate = ceiling.matmul_flops_per_s / 1e9
        shares = [
            f"{number(row.useful_share * rate)} ({row.useful_share:.0%}) for {row.strategy}"
            for row in rows
        ]
        yield (
            f"This machine multiplies matrices at {number(rate)} GFLOP/s at best. Useful work, "
            f"without padding or the logits of prompts, runs at {listing(shares)}."
        )
