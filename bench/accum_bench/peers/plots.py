"""The peers' two plots: all entrants, and our levers."""

import textwrap
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from accum_bench.peers.entrants import LEVERS, PLAIN, TUNED, TUNED_TRAINER
from accum_bench.peers.summary import fastest
from accum_bench.report.phrases import DEVICE_NAMES, scenario_title
from accum_bench.report.plots import STYLE, Plot
from accum_bench.results.statistics import speed_up

PLOT_FILES = _PEERS_FILE, _LEVERS_FILE = "plots/peers.png", "plots/levers.png"
_PEER, _OURS, _TUNED, _MARK = "#999999", "#0072B2", "#009E73", "#D55E00"


def draw_plots(folder: Path, frame: pd.DataFrame) -> list[Plot]:
    (folder / "plots").mkdir(exist_ok=True)
    rows, plots = frame[frame.at_limit & (frame.status == "ok")], []
    rivals = rows[rows.is_peer | rows.strategy.isin([PLAIN, TUNED, TUNED_TRAINER])]
    levers = rows[rows.strategy.isin(LEVERS)]
    with mpl.rc_context(STYLE):
        if len(rivals):
            caption = "Bars are at the common limit, and lines are 95% intervals over rounds."
            plots.append(Plot(_PEERS_FILE, "Speed and memory", caption))
            _peers(rivals.sort_values("tokens_per_s"), frame).savefig(folder / plots[-1].path)
        if PLAIN in set(levers.strategy) and len(levers) > 1:
            caption = (
                "cut_alone, pack_alone and in_place_alone are what exact accumulation earns. "
                "head_alone is what the head earns, with attention's causal kernel where the "
                "mask can go."
            )
            plots.append(Plot(_LEVERS_FILE, "Each lever on its own", caption))
            _levers(levers.iloc[::-1]).savefig(folder / plots[-1].path)
    return plots


def _peers(rows: pd.DataFrame, frame: pd.DataFrame) -> Figure:
    figure, speed, memory = _figure(rows)
    _bars(speed, rows, list(rows.tokens_per_s))
    speed.hlines(range(len(rows)), rows.tokens_per_s_low, rows.tokens_per_s_high, "black")
    for place, name in enumerate(rows.strategy):
        if not (best := fastest(frame[frame.strategy == name])).at_limit:
            speed.plot(best.tokens_per_s, place, "D", color=_MARK, ms=5)
    speed.set_xlabel(f"real tokens a second ({DEVICE_NAMES[rows.device.iloc[0]]})")
    _bars(memory, rows, list(rows.peak_mib))
    memory.plot(rows.resident_mib, range(len(rows)), "o", color="black", ms=5)
    memory.set_xlabel("peak of tensors (MiB)")
    for axes in (speed, memory):
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    handles = [
        Patch(fill=False, edgecolor=_PEER, hatch="///", label="wrong, or not proven"),
        Line2D([], [], color=_MARK, marker="D", ls="", label="at a better size"),
        Line2D([], [], color="black", marker="o", ls="", label="growth of the resident set"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _levers(rows: pd.DataFrame) -> Figure:
    figure, speed, memory = _figure(rows)
    plain = rows[rows.strategy == PLAIN].iloc[0]
    gains, low, high = zip(*(speed_up(each, plain.seconds) for each in rows.seconds), strict=True)
    _bars(speed, rows, list(gains))
    speed.hlines(range(len(rows)), low, high, "black")
    _bars(memory, rows, list(rows.peak_mib / plain.peak_mib))
    for axes, what in ((speed, "speed"), (memory, "peak of tensors")):
        axes.axvline(1, color="black", lw=0.8, ls=":")
        axes.set_xlabel(f"{what} ÷ {PLAIN}'s")
    return figure


def _figure(rows: pd.DataFrame) -> tuple[Figure, Axes, Axes]:
    figure = Figure(figsize=(9.5, 1.5 + 0.36 * len(rows)), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(scenario_title(rows.iloc[0]), 95), fontsize=11)
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    speed.set_yticks(range(len(rows)), list(rows.strategy))
    for axes in (speed, memory):
        axes.grid(False, axis="y")
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, speed, memory


def _bars(axes: Axes, rows: pd.DataFrame, values: list[float]) -> None:
    for place, (row, value) in enumerate(zip(rows.itertuples(), values, strict=True)):
        colour = _PEER if row.is_peer else _TUNED if row.strategy == TUNED else _OURS
        is_right = row.verdict == "pass"
        hatch = None if is_right else "///"
        axes.barh(place, value, 0.65, color=colour, edgecolor=colour, fill=is_right, hatch=hatch)
