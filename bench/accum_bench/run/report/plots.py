"""The plots. Each is drawn from the summary or the stored records alone."""

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    MaxNLocator,
    NullLocator,
    PercentFormatter,
)

from accum_bench.catalogue import FULL_BATCH, TUNED
from accum_bench.report.answer import Answer
from accum_bench.report.phrases import MIB, plural, scenario_title
from accum_bench.report.plots import STYLE, Plot
from accum_bench.results.schema import SHARDED, SkewPoint
from accum_bench.results.store import Results
from accum_bench.run.report.drawing import (
    LOOKS,
    add_legend,
    doubling_axis,
    draw_series,
    in_order,
    new_figure,
    throughput_axis,
    with_looks,
)
from accum_bench.run.report.overview_plot import speed_against_memory
from accum_bench.run.report.summary import SCENARIO, scenarios_of
from accum_bench.run.report.training import reference_of
from accum_bench.run.report.training_plot import after_training
from accum_impls.bench_api import EXACT_IN_FLOAT64

PLOT_FILES = [
    f"plots/{name}{number}.png"
    for name in (
        "training",
        "error-vs-skew",
        "throughput-vs-micro-batch",
        "throughput-vs-memory",
        "communication-vs-k",
        "memory-vs-communication",
    )
    for number in ("", "-[0-9]", "-[0-9][0-9]")
]
_SMALLEST_ERROR = 1e-17  # a log axis has no zero


def draw_plots(
    folder: Path, results: Results, summary: pd.DataFrame, answers: list[Answer]
) -> tuple[list[dict[str, Plot]], list[Plot]]:
    """Returns each answer's own plots by name, and then the others."""
    (folder / "plots").mkdir(exist_ok=True)
    summary, saved = with_looks(summary), Counter[str]()

    def save(name: str, title: str, caption: str, figure: Figure) -> Plot:
        saved[name] += 1
        path = f"plots/{name}{f'-{saved[name]}' if saved[name] > 1 else ''}.png"
        figure.savefig(folder / path, dpi=110)
        return Plot(path, title, caption)

    with mpl.rc_context(STYLE):
        own = [
            {each[0]: save(*each) for each in _of_an_answer(results, rows, answer)}
            for rows, answer in zip(scenarios_of(summary), answers, strict=True)
        ]
        return own, [save(*each) for each in _figures(results, summary)]


def _of_an_answer(
    results: Results, rows: pd.DataFrame, answer: Answer
) -> Iterator[tuple[str, str, str, Figure]]:
    if len(measured := rows[rows.status == "ok"]):
        yield (
            "throughput-vs-memory",
            "Speed against memory",
            "Higher and further left is better. A line joins a strategy's micro-batch sizes. A "
            "cross behind a marker is a wrong strategy that costs the same.",
            speed_against_memory(measured, answer.winner, results.header.memory_limit),
        )
    trained = rows[rows.loss_gap.notna() & rows.k.notna()]
    if len(trained) and (reference := reference_of(results, trained.iloc[0])):
        yield (
            "training",
            "Held-out loss and weights after training",
            "Points are means over the data seeds, moved apart sideways. Bars are 95% intervals of "
            "the difference from the full batch with the same seed. The band is the full batch's "
            "standard deviation between seeds. Distance is a share of how far the full batch's "
            "weights moved.",
            after_training(trained, reference),
        )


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
    figure, (linear, logarithmic) = new_figure(points.workload.iloc[0], panels=2, same_scale=False)
    skews = points.targets.map(lambda targets: targets[0] / targets[1])
    points = points.assign(skew_ratio=skews, error=points.error.clip(lower=_SMALLEST_ERROR))
    points = points.assign(look=points.strategy.map(LOOKS.get))
    for axes in (linear, logarithmic):
        for _, own in points.groupby("strategy", sort=False):
            draw_series(axes, own, own.skew_ratio, own.error, own.error <= EXACT_IN_FLOAT64)
        doubling_axis(axes, [size for size in (1, 2, 4, 8, 16, 32) if size <= skews.max() * 1.1])
        axes.set_xlabel("skew (ratio of the two target counts)")
    linear.set_ylabel("gradient error (relative L2)")
    top = max(1, points.error.replace(math.inf, 0).max())
    linear.set(title="linear scale", ylim=(-0.05 * top, 1.08 * top))
    linear.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    logarithmic.set(title="log scale", yscale="log", ylim=(_SMALLEST_ERROR / 10, 100))
    logarithmic.set_yticks([1e-16, 1e-12, 1e-8, 1e-4, 1], ["1e-16", "1e-12", "1e-8", "1e-4", "1"])
    logarithmic.yaxis.set_minor_locator(NullLocator())
    add_legend(figure, points)
    return figure


def _by_ranks(
    rows: pd.DataFrame, draw: Callable[[Axes, pd.DataFrame], None], syncs_apart: bool = True
) -> Figure:
    titles = rows.place + (rows.sync_each & syncs_apart).map({True: ", sync_each", False: ""})
    ordered = rows.sort_values(["ranks", "parallel", "sync_each"], kind="stable")
    groups = list(ordered.groupby(titles, sort=False))
    figure, panels = new_figure(scenario_title(rows.iloc[0]), len(groups))
    for axes, (title, own) in zip(panels, groups, strict=True):
        draw(axes, own.sort_values("micro_batch", kind="stable"))
        ranks = own.ranks.iloc[0]
        threads = f", {plural(own.threads.iloc[0], 'thread')}{' each' if ranks > 1 else ''}"
        axes.set_title(textwrap.fill(title + (threads if own.device.iloc[0] == "cpu" else ""), 42))
        if (position := axes.get_subplotspec()) and not position.is_first_col():
            axes.set_ylabel("")
    panels[0].set_ylim(0, 1.08 * max(axes.dataLim.y1 for axes in panels))
    add_legend(figure, rows)
    return figure


def _throughput_by_size(axes: Axes, rows: pd.DataFrame) -> None:
    names = in_order(rows)
    for place, name in enumerate(names):
        own = rows[rows.strategy == name]
        shift = 0 if name == FULL_BATCH else place - (len(names) - 1) / 2
        sizes = own.micro_batch * 1.07**shift
        axes.vlines(sizes, own.tokens_per_s_low, own.tokens_per_s_high, own.look.iloc[0][0], lw=1)
        draw_series(axes, own, sizes, own.tokens_per_s, own.verdict == "pass", size=7)
    doubling_axis(axes, sorted(set(rows.micro_batch)))
    axes.set_xlabel("micro-batch (rows)")
    throughput_axis(axes, rows)


def _communication_by_k(axes: Axes, rows: pd.DataFrame) -> None:
    for _, own in rows.groupby("strategy", sort=False):
        sent = own.collective_bytes.astype(float) / MIB
        draw_series(axes, own, own.k.astype(float), sent, own.verdict == "pass")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("k, micro-batches of a rank in a step")
    axes.set_ylabel("communication (MiB a step)")


def _memory_by_communication(axes: Axes, rows: pd.DataFrame) -> None:
    for _, own in rows.groupby(["strategy", "micro_batch"], sort=False):
        own = own.sort_values("sync_each")
        sent = own.collective_bytes.astype(float) / MIB
        draw_series(axes, own, sent, own.peak_mib, own.verdict == "pass", size=6)
        if len(own) == 2:
            start, end = zip(sent, own.peak_mib, strict=True)
            arrow = {"arrowstyle": "->", "color": own.look.iloc[0][0], "shrinkB": 4}
            axes.annotate("", end, start, arrowprops=arrow)
    axes.set_xlim(left=0)
    axes.set(xlabel="communication (MiB a step)", ylabel="peak memory of a rank (MiB)")
