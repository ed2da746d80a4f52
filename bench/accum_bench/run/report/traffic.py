"""What a report says about communication: what syncing once saves, and what it costs."""

from collections.abc import Iterator

import pandas as pd

from accum_bench.report.phrases import MIB, listing, number, span, with_interval
from accum_bench.results.schema import SHARDED
from accum_bench.results.statistics import speed_up


def traffic_findings(rows: pd.DataFrame) -> Iterator[str]:
    sending = rows[(rows.ranks > 1) & rows.collective_bytes.notna()]
    places = list(sending.sort_values("ranks", kind="stable").groupby("place", sort=False))
    for topic in (_syncing_once, _memory_for_traffic):
        if sentences := [each for place, own in places for each in topic(str(place), own)]:
            yield " ".join(sentences)


def _syncing_once(place: str, rows: pd.DataFrame) -> Iterator[str]:
    naive, once = (rows[rows.strategy == name] for name in ("naive", "no_sync"))
    pairs = naive.merge(once, on="micro_batch", suffixes=("", "_once")).sort_values("k")
    if pairs.empty:
        return
    ratios = [
        f"{each.collective_bytes / each.collective_bytes_once:.1f}× as much at k = {each.k}"
        for each in pairs.itertuples()
    ]
    sent = span([number(each / MIB) for each in sorted(pairs.collective_bytes_once)])
    text = f"On {place}, no_sync communicates {sent} MiB a step, and naive "
    text += f"{listing(list(dict.fromkeys(ratios)))}."
    if (last := pairs.iloc[-1]).status == last.status_once == "ok":
        gain = with_interval(*speed_up(last.seconds_once, last.seconds), "×")
        text += f" At k = {last.k}, no_sync runs at {gain} the speed of naive."
    yield text


def _memory_for_traffic(place: str, rows: pd.DataFrame) -> Iterator[str]:
    """For the first strategy that passed both ways, at its largest k."""
    sharded = rows[rows.parallel.isin(SHARDED) & (rows.status == "ok") & (rows.verdict == "pass")]
    pairs = sharded[sharded.sync_each].merge(
        sharded[~sharded.sync_each], on=["strategy", "micro_batch"], suffixes=("", "_last")
    )
    if pairs.empty:
        return
    pair = pairs.loc[pairs[pairs.strategy == pairs.strategy.iloc[0]].k.idxmax()]
    yield (
        f"On {place}, sync_each takes the peak of {pair.strategy} at k = {pair.k} from "
        f"{number(pair.peak_mib_last)} to {number(pair.peak_mib)} MiB, and its communication from "
        f"{number(pair.collective_bytes_last / MIB)} to {number(pair.collective_bytes / MIB)} MiB. "
        f"It runs at {with_interval(*speed_up(pair.seconds, pair.seconds_last), '×')} the speed."
    )
