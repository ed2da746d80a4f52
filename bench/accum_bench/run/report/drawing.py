"""What a run's plots share: each strategy's look, and their panels, axes and legend."""

import math
import textwrap
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, StrMethodFormatter

from accum_bench.catalogue import FULL_BATCH
from accum_bench.report.phrases import DEVICE_NAMES

# Okabe and Ito's colours, which colour-blind readers can tell apart. Strategies that often share
# a point have markers of different sizes, so that none hides another.
LOOKS = {
    "naive": ("#D55E00", "o", 13),
    "no_sync": ("#E69F00", "s", 8),
    "loss_scaled": ("#CC79A7", "^", 6),
    "token_normalized": ("#0072B2", "o", 6),
    "fused": ("#56B4E9", "v", 7),
    "tuned": ("#009E73", "D", 6),
    "grad_cached": ("#009E73", "h", 8),  # never beside tuned
    "undivided": ("#777777", "p", 11),
    "full_batch": ("#000000", "*", 11),
}
_OWN_LOOKS = [("#332288", "P", 8), ("#882255", "X", 8), ("#999933", "<", 8), ("#44AA99", ">", 8)]


def with_looks(summary: pd.DataFrame) -> pd.DataFrame:
    own = [name for name in summary.strategy.unique() if name not in LOOKS]
    looks = LOOKS | dict(zip(own, cycle(_OWN_LOOKS), strict=False))
    return summary.assign(look=summary.strategy.map(looks.get))


def throughput_axis(axes: Axes, rows: pd.DataFrame) -> None:
    unit = "real tokens" if rows.unit.iloc[0] == "tokens" else "rows"
    axes.set_ylabel(f"{unit} a second ({DEVICE_NAMES[rows.device.iloc[0]]})")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def new_figure(title: str, panels: int, same_scale: bool = True) -> tuple[Figure, list[Axes]]:
    columns = panels if panels <= 3 else 2 if panels == 4 else 3
    lines = math.ceil(panels / columns)
    size = max(9.5, 2 + 3.75 * columns), 0.6 + 3.8 * lines
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(textwrap.fill(title, 95), fontsize=11)  # wrap=True would parse a $ as math
    grid = list(figure.subplots(lines, columns, sharey=same_scale, squeeze=False).flat)
    for spare in grid[panels:]:
        spare.remove()
    return figure, grid[:panels]


def draw_series(
    axes: Axes, rows: pd.DataFrame, x: Any, y: Any, correct: Any, size: int | None = None
) -> None:
    name, (colour, marker, own_size) = rows.strategy.iloc[0], rows.look.iloc[0]
    axes.plot(x, y, "-" if correct.all() else ":", color=colour, lw=1.4)
    size = own_size if size is None or name == FULL_BATCH else size
    for chosen, face in ((~correct, "none"), (correct, colour)):
        axes.plot(x[chosen], y[chosen], marker, c=colour, mfc=face, ms=size, zorder=20 - own_size)


def doubling_axis(axes: Axes, ticks: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def in_order(rows: pd.DataFrame) -> list[str]:
    present = list(rows.strategy.unique())
    return [name for name in dict.fromkeys([*LOOKS, *present]) if name in present]


def add_legend(figure: Figure, rows: pd.DataFrame) -> None:
    looks, handles = dict(zip(rows.strategy, rows.look, strict=True)), []
    for name in in_order(rows):
        colour, marker, _ = looks[name]
        label = textwrap.fill(Path(name).name, 24)
        handles.append(Line2D([], [], color=colour, marker=marker, ms=7, ls="", label=label))
    key = "filled: equals\nthe full batch\n\nhollow: wrong,\nor not proven"
    handles.append(Line2D([], [], ls="", label=f"\n{key}"))
    figure.legend(handles=handles, loc="outside right center", frameon=False)
