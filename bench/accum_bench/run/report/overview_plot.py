"""The picture on the first screen: every configuration's speed against its memory."""

import textwrap
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from accum_bench.report.phrases import MIB, amount, listing, setting
from accum_bench.run.report.drawing import in_order, throughput_axis

_WRONG: dict[str, Any] = {"marker": "x", "color": "#c1121f", "ms": 10, "mew": 1.1, "ls": ""}
_UNPROVEN: dict[str, Any] = {"marker": "o", "color": "#777777", "mfc": "none", "ls": ""}


def speed_against_memory(rows: pd.DataFrame, winner: int | None, limit: int | None) -> Figure:
    figure = Figure(figsize=(5.8, 5.0), layout="constrained")
    axes = figure.subplots()
    handles = _draw_the_correct(axes, rows[rows.verdict == "pass"], winner)
    for verdict, word, style in (
        ("fail", "WRONG", _WRONG),
        ("inconclusive", "unproven", _UNPROVEN),
    ):
        if len(own := rows[rows.verdict == verdict]):
            names = listing([Path(name).name for name in in_order(own)])
            label = textwrap.fill(f"{word}: {names}", 34)
            handles += axes.plot(own.needed_mib, own.tokens_per_s, **style, label=label, zorder=3)
    low, high = rows.needed_mib.min(), rows.needed_mib.max()
    # A limit that is far away would squeeze the points together.
    if limit is not None and low / 4 < limit / MIB < 4 * high:
        low, high = min(low, limit / MIB), max(high, limit / MIB)
        label = f"more than {amount(limit)}"
        handles.append(axes.axvspan(limit / MIB, 2 * high, color="#0000001c", lw=0, label=label))
    axes.set(xscale="log", xlim=(low / 1.2, high * 1.2), ylim=(0, 1.25 * rows.tokens_per_s.max()))
    steps = (1,) if high > 16 * low else (1, 1.5) if high > 2 * low else (1, 1.25, 1.5, 1.75)
    axes.xaxis.set_major_locator(LogLocator(base=2, subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    kind = "reserved" if rows.reserved_mib.notna().any() else "peak"
    axes.set_xlabel(f"{kind} memory of a rank (MiB, log scale)")
    throughput_axis(axes, rows)
    if winner is not None:
        _mark(axes, rows.loc[winner], on_the_left=rows.needed_mib[winner] ** 2 <= low * high)
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _draw_the_correct(axes: Axes, rows: pd.DataFrame, winner: int | None) -> list[Any]:
    """The winner's ranks get solid lines and filled markers."""
    places = rows.place + rows.sync_each.map({True: ", sync_each", False: ""})
    order = list(dict.fromkeys([*([] if winner is None else [places[winner]]), *places]))
    lines = dict(zip(order, chain(["-"], cycle(["--", ":", "-."])), strict=False))
    for (_, place), own in rows.sort_values("micro_batch").groupby(["strategy", places]):
        colour, marker, size = own.look.iloc[0]
        face = colour if place == order[0] else "white"
        style = {"ls": lines[place], "marker": marker, "ms": min(size, 10), "mfc": face}
        axes.plot(own.needed_mib, own.tokens_per_s, color=colour, lw=1.3, zorder=4, **style)
    looks = dict(zip(rows.strategy, rows.look, strict=True))
    handles = [
        Line2D([], [], color=looks[name][0], marker=looks[name][1], ls="", label=Path(name).name)
        for name in in_order(rows)
    ]
    for place, line in lines.items() if len(lines) > 1 else ():
        face = "#555555" if place == order[0] else "white"
        style = {"color": "#555555", "marker": "o", "ms": 5, "mfc": face, "ls": line}
        handles.append(Line2D([], [], label=textwrap.fill(place, 34), **style))
    return handles


def _mark(axes: Axes, row: Any, *, on_the_left: bool) -> None:
    point = row.needed_mib, row.tokens_per_s
    axes.plot(*point, "o", ms=17, mfc="none", mec="black", mew=1.4, zorder=5)
    axes.annotate(
        Path(setting(row)).name.replace(" at ", "\nat "),
        point,
        (-8 if on_the_left else 8, 13),
        textcoords="offset points",
        ha="left" if on_the_left else "right",
        fontweight="bold",
        in_layout=False,
    )
