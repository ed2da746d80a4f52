"""The plots. Each is drawn from the summary or the stored records alone."""

import math
import textwrap
from collections.abc import Callable, Iterator
from itertools import cycle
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

from accum_bench.catalogue import FULL_BATCH, TUNED
from accum_bench.report.phrases import DEVICE_NAMES, MIB, plural, scenario_title
from accum_bench.report.plots import STYLE, Plot
from accum_bench.results.schema import SHARDED, SkewPoint
from accum_bench.results.store import Results
from accum_bench.run.report.summary import SCENARIO
from accum_impls.bench_api import EXACT_IN_FLOAT64

# Okabe and Ito's colours, which colour-blind readers can tell apart. Strategies that often share
# a point have markers of different sizes, so that none hides another.
_LOOKS = {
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
PLOT_FILES = [
    f"plots/{name}{number}.png"
    for name in (
        "error-vs-skew",
        "throughput-vs-micro-batch",
        "throughput-vs-memory",
        "communication-vs-k",
        "memory-vs-communication",
    )
    for number in ("", "-[0-9]", "-[0-9][0-9]")
]
_SMALLEST_ERROR = 1e-17  # a log axis has no zero


def draw_plots(folder: Path, results: Results, summary: pd.DataFrame) -> list[Plot]:
    (folder / "plots").mkdir(exist_ok=True)
    own = [name for name in summary.strategy.unique() if name not in _LOOKS]
    looks = _LOOKS | dict(zip(own, cycle(_OWN_LOOKS), strict=False))
    summary = summary.assign(look=summary.strategy.map(looks.get))
    plots: list[Plot] = []
    with mpl.rc_context(STYLE):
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
            "Bars are 95% intervals over launches, and points are moved apart sideways."
            + (
                " For tuned, the size is a budget of that many rows of the maximum length."
                if TUNED in set(rows.strategy)
                else ""
            ),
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
        if (sharded := rows[rows.parallel.isin(SHARDED)]).sync_each.any():
            yield (
                "memory-vs-communication",
                "Memory against communication",
                "Each arrow leads from syncing on the last micro-batch to sync_each, at one k.",
                _by_ranks(sharded, _memory_by_communication, syncs_apart=False),
            )


def _error_by_skew(points: pd.DataFrame) -> Figure:
    figure, (linear, logarithmic) = _figure(points.workload.iloc[0], panels=2, same_scale=False)
    skews = points.targets.map(lambda targets: targets[0] / targets[1])
    points = points.assign(skew_ratio=skews, error=points.error.clip(lower=_SMALLEST_ERROR))
    points = points.assign(look=points.strategy.map(_LOOKS.get))
    for axes in (linear, logarithmic):
        for _, own in points.groupby("strategy", sort=False):
            _series(axes, own, own.skew_ratio, own.error, own.error <= EXACT_IN_FLOAT64)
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


def _by_ranks(
    rows: pd.DataFrame, draw: Callable[[Axes, pd.DataFrame], None], syncs_apart: bool = True
) -> Figure:
    titles = rows.place + (rows.sync_each & syncs_apart).map({True: ", sync_each", False: ""})
    ordered = rows.sort_values(["ranks", "parallel", "sync_each"], kind="stable")
    groups = list(ordered.groupby(titles, sort=False))
    figure, panels = _figure(scenario_title(rows.iloc[0]), len(groups))
    for axes, (title, own) in zip(panels, groups, strict=True):
        draw(axes, own.sort_values("micro_batch", kind="stable"))
        ranks = own.ranks.iloc[0]
        threads = f", {plural(own.threads.iloc[0], 'thread')}{' each' if ranks > 1 else ''}"
        axes.set_title(textwrap.fill(title + (threads if own.device.iloc[0] == "cpu" else ""), 42))
        if (position := axes.get_subplotspec()) and not position.is_first_col():
            axes.set_ylabel("")
    panels[0].set_ylim(0, 1.08 * max(axes.dataLim.y1 for axes in panels))
    _legend(figure, rows)
    return figure


def _throughput_by_size(axes: Axes, rows: pd.DataFrame) -> None:
    names = _in_order(rows)
    for place, name in enumerate(names):
        own = rows[rows.strategy == name]
        shift = 0 if name == FULL_BATCH else place - (len(names) - 1) / 2
        sizes = own.micro_batch * 1.07**shift
        axes.vlines(sizes, own.tokens_per_s_low, own.tokens_per_s_high, own.look.iloc[0][0], lw=1)
        _series(axes, own, sizes, own.tokens_per_s, own.verdict == "pass", size=7)
    _doubling_axis(axes, sorted(set(rows.micro_batch)))
    axes.set_xlabel("micro-batch (rows)")
    _throughput_axis(axes, rows)


def _throughput_by_memory(axes: Axes, rows: pd.DataFrame) -> None:
    for _, own in rows.groupby("strategy", sort=False):
        _series(axes, own, own.peak_mib, own.tokens_per_s, own.verdict == "pass", size=7)
    axes.set(xscale="log", xlim=(rows.peak_mib.min() / 1.5, rows.peak_mib.max() * 1.5))
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_xlabel("peak memory of a rank (MiB, log scale)")
    _throughput_axis(axes, rows)


def _communication_by_k(axes: Axes, rows: pd.DataFrame) -> None:
    for _, own in rows.groupby("strategy", sort=False):
        sent = own.collective_bytes.astype(float) / MIB
        _series(axes, own, own.k.astype(float), sent, own.verdict == "pass")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("k, micro-batches of a rank in a step")
    axes.set_ylabel("communication (MiB a step)")


def _memory_by_communication(axes: Axes, rows: pd.DataFrame) -> None:
    for _, own in rows.groupby(["strategy", "micro_batch"], sort=False):
        own = own.sort_values("sync_each")
        sent = own.collective_bytes.astype(float) / MIB
        _series(axes, own, sent, own.peak_mib, own.verdict == "pass", size=6)
        if len(own) == 2:
            start, end = zip(sent, own.peak_mib, strict=True)
            arrow = {"arrowstyle": "->", "color": own.look.iloc[0][0], "shrinkB": 4}
            axes.annotate("", end, start, arrowprops=arrow)
    axes.set_xlim(left=0)
    axes.set(xlabel="communication (MiB a step)", ylabel="peak memory of a rank (MiB)")


def _throughput_axis(axes: Axes, rows: pd.DataFrame) -> None:
    unit = "real tokens" if rows.unit.iloc[0] == "tokens" else "rows"
    axes.set_ylabel(f"{unit} a second ({DEVICE_NAMES[rows.device.iloc[0]]})")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _figure(title: str, panels: int, same_scale: bool = True) -> tuple[Figure, list[Axes]]:
    columns = panels if panels <= 3 else 2 if panels == 4 else 3
    lines = math.ceil(panels / columns)
    size = max(9.5, 2 + 3.75 * columns), 0.6 + 3.8 * lines
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(textwrap.fill(title, 95), fontsize=11)  # wrap=True would parse a $ as math
    grid = list(figure.subplots(lines, columns, sharey=same_scale, squeeze=False).flat)
    for spare in grid[panels:]:
        spare.remove()
    return figure, grid[:panels]


def _series(
    axes: Axes, rows: pd.DataFrame, x: Any, y: Any, correct: Any, size: int | None = None
) -> None:
    name, (colour, marker, own_size) = rows.strategy.iloc[0], rows.look.iloc[0]
    axes.plot(x, y, "-" if correct.all() else ":", color=colour, lw=1.4)
    size = own_size if size is None or name == FULL_BATCH else size
    for chosen, face in ((~correct, "none"), (correct, colour)):
        axes.plot(x[chosen], y[chosen], marker, c=colour, mfc=face, ms=size, zorder=20 - own_size)


def _doubling_axis(axes: Axes, ticks: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _in_order(rows: pd.DataFrame) -> list[str]:
    present = list(rows.strategy.unique())
    return [name for name in dict.fromkeys([*_LOOKS, *present]) if name in present]


def _legend(figure: Figure, rows: pd.DataFrame) -> None:
    looks, handles = dict(zip(rows.strategy, rows.look, strict=True)), []
    for name in _in_order(rows):
        colour, marker, _ = looks[name]
        label = textwrap.fill(Path(name).name, 24)
        handles.append(Line2D([], [], color=colour, marker=marker, ms=7, ls="", label=label))
    key = "filled: equals\nthe full batch\n\nhollow: wrong,\nor not proven"
    handles.append(Line2D([], [], ls="", label=f"\n{key}"))
    figure.legend(handles=handles, loc="outside right center", frameon=False)
