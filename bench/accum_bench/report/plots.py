"""The four plots. Each is drawn from the summary or the stored records alone."""

import math
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    LogLocator,
    MaxNLocator,
    NullLocator,
    PercentFormatter,
    StrMethodFormatter,
)

from accum_bench.catalogue import FULL_BATCH
from accum_bench.report.summary import MIB, SCENARIO
from accum_bench.report.wording import DEVICE_NAMES, plural, scenario_title
from accum_bench.schema import SkewPoint
from accum_bench.store import Results
from accum_impls.verify.tolerance import EXACT_IN_FLOAT64

# Okabe and Ito's colours, which colour-blind readers can tell apart. Strategies that often share
# a point have markers of different sizes, so that none hides another.
_LOOKS = {
    "naive": ("#D55E00", "o", 13),
    "no_sync": ("#E69F00", "s", 8),
    "loss_scaled": ("#CC79A7", "^", 6),
    "token_normalized": ("#0072B2", "o", 6),
    "fused": ("#56B4E9", "v", 7),
    "tuned": ("#009E73", "D", 6),
    "undivided": ("#777777", "p", 11),
    "full_batch": ("#000000", "*", 11),
}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a file's name stays a $
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_SMALLEST_ERROR = 1e-17  # a log axis has no zero


@dataclass(frozen=True)
class Plot:
    path: str  # inside the output folder
    title: str
    caption: str


def draw_plots(folder: Path, results: Results, summary: pd.DataFrame) -> list[Plot]:
    (folder / "plots").mkdir(exist_ok=True)
    plots: list[Plot] = []
    with mpl.rc_context(_STYLE):
        for name, title, caption, figure in _figures(results, summary):
            earlier = sum(plot.title == title for plot in plots)
            path = f"plots/{name}{f'-{earlier + 1}' if earlier else ''}.png"
            figure.savefig(folder / path, dpi=110)
            plots.append(Plot(path, title, caption))
    return plots


def _figures(results: Results, summary: pd.DataFrame) -> Iterator[tuple[str, str, str, Figure]]:
    if points := [point.model_dump() for point in results.of(SkewPoint)]:
        for _, own in pd.DataFrame(points).groupby(["workload", "device"], sort=False):
            caption = (
                "Four real rows in two micro-batches, in float64; the second one's completions "
                "are cut shorter and shorter. Errors near 1e-16 are rounding."
            )
            yield "error-vs-skew", "Error against length skew", caption, _error_by_skew(own)
    for _, rows in summary[summary.status == "ok"].groupby(SCENARIO, sort=False):
        yield (
            "throughput-vs-micro-batch",
            "Throughput against micro-batch size",
            "Bars are 95% intervals over launches, and points are moved apart sideways. "
            "For tuned, the size is a budget of that many rows of the maximum length.",
            _by_ranks(rows, _throughput_by_size),
        )
        yield (
            "throughput-vs-memory",
            "Throughput against memory",
            "Higher and further left is better. A line joins a strategy's micro-batch sizes.",
            _by_ranks(rows, _throughput_by_memory),
        )
        if (rows.ranks > 1).any():
            yield (
                "communication-vs-k",
                "Communication against k",
                "What one rank hands to collectives in a step. Strategies that sync once coincide.",
                _by_ranks(rows[rows.ranks > 1], _communication_by_k),
            )


def _error_by_skew(points: pd.DataFrame) -> Figure:
    figure, (linear, logarithmic) = _figure(points.workload.iloc[0], panels=2, same_scale=False)
    skews = points.targets.map(lambda targets: targets[0] / targets[1])
    points = points.assign(skew_ratio=skews, error=points.error.clip(lower=_SMALLEST_ERROR))
    for axes in (linear, logarithmic):
        for name, own in points.groupby("strategy", sort=False):
            _series(axes, str(name), own.skew_ratio, own.error, own.error <= EXACT_IN_FLOAT64)
        _doubling_axis(axes, [size for size in (1, 2, 4, 8, 16, 32) if size <= skews.max() * 1.1])
        axes.set_xlabel("skew (ratio of the two target counts)")
    linear.set_ylabel("gradient error (relative L2)")
    top = max(1, points.error.replace(math.inf, 0).max())
    linear.set(title="linear scale", ylim=(-0.05 * top, 1.08 * top))
    linear.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    logarithmic.set(title="log scale", yscale="log", ylim=(_SMALLEST_ERROR / 10, 100))
    logarithmic.set_yticks([1e-16, 1e-12, 1e-8, 1e-4, 1], ["1e-16", "1e-12", "1e-8", "1e-4", "1"])
    logarithmic.yaxis.set_minor_locator(NullLocator())
    _legend(figure, points)
    return figure


def _by_ranks(rows: pd.DataFrame, draw: Callable[[Axes, pd.DataFrame], None]) -> Figure:
    groups = list(rows.groupby("ranks"))
    figure, panels = _figure(scenario_title(rows.iloc[0]), len(groups))
    for axes, (ranks, own) in zip(panels, groups, strict=True):
        draw(axes, own.sort_values("micro_batch", kind="stable"))
        threads = f", {plural(own.threads.iloc[0], 'thread')}{' each' if ranks > 1 else ''}"
        axes.set_title(plural(ranks, "rank") + (threads if own.device.iloc[0] == "cpu" else ""))
        axes.label_outer()
    panels[0].set_ylim(0, 1.08 * max(axes.dataLim.y1 for axes in panels))
    _legend(figure, rows)
    return figure


def _throughput_by_size(axes: Axes, rows: pd.DataFrame) -> None:
    names = [name for name in _LOOKS if name in set(rows.strategy)]
    for place, name in enumerate(names):
        own = rows[rows.strategy == name]
        shift = 0 if name == FULL_BATCH else place - (len(names) - 1) / 2
        sizes = own.micro_batch * 1.07**shift
        axes.vlines(sizes, own.tokens_per_s_low, own.tokens_per_s_high, _LOOKS[name][0], lw=1)
        _series(axes, name, sizes, own.tokens_per_s, own.verdict == "pass", size=7)
    _doubling_axis(axes, sorted(set(rows.micro_batch)))
    axes.set_xlabel("micro-batch (rows)")
    _throughput_axis(axes, rows)


def _throughput_by_memory(axes: Axes, rows: pd.DataFrame) -> None:
    for name, own in rows.groupby("strategy", sort=False):
        _series(axes, str(name), own.peak_mib, own.tokens_per_s, own.verdict == "pass", size=7)
    axes.set(xscale="log", xlim=(rows.peak_mib.min() / 1.5, rows.peak_mib.max() * 1.5))
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_xlabel("peak memory of a rank (MiB, log scale)")
    _throughput_axis(axes, rows)


def _communication_by_k(axes: Axes, rows: pd.DataFrame) -> None:
    for name, own in rows.groupby("strategy", sort=False):
        sent = own.collective_bytes.astype(float) / MIB
        _series(axes, str(name), own.k.astype(float), sent, own.verdict == "pass")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("k, micro-batches of a rank in a step")
    axes.set_ylabel("communication (MiB a step)")


def _throughput_axis(axes: Axes, rows: pd.DataFrame) -> None:
    axes.set_ylabel(f"real tokens a second ({DEVICE_NAMES[rows.device.iloc[0]]})")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _figure(title: str, panels: int, same_scale: bool = True) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(9.5, 2 + 3.75 * panels), 4.4), layout="constrained")
    figure.suptitle(textwrap.fill(title, 95), fontsize=11)  # wrap=True would parse a $ as math
    return figure, list(figure.subplots(1, panels, sharey=same_scale, squeeze=False)[0])


def _series(axes: Axes, name: str, x: Any, y: Any, correct: Any, size: int | None = None) -> None:
    colour, marker, own_size = _LOOKS[name]
    axes.plot(x, y, "-" if correct.all() else ":", color=colour, lw=1.4)
    size = own_size if size is None or name == FULL_BATCH else size
    for chosen, face in ((~correct, "none"), (correct, colour)):
        axes.plot(x[chosen], y[chosen], marker, c=colour, mfc=face, ms=size, zorder=20 - own_size)


def _doubling_axis(axes: Axes, ticks: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _legend(figure: Figure, rows: pd.DataFrame) -> None:
    handles = [
        Line2D([], [], color=colour, marker=marker, ms=7, ls="", label=name)
        for name, (colour, marker, _) in _LOOKS.items()
        if name in set(rows.strategy)
    ]
    key = "filled: equals\nthe full batch\n\nhollow: wrong,\nor not proven"
    handles.append(Line2D([], [], ls="", label=f"\n{key}"))
    figure.legend(handles=handles, loc="outside right center", frameon=False)
