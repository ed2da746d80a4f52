"""Held-out loss and weights after training, against k and beside the spread between seeds."""

from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from accum_bench.catalogue import FULL_BATCH
from accum_bench.report.phrases import scenario_title
from accum_bench.run.report.drawing import add_legend, doubling_axis, draw_series, in_order
from accum_bench.run.report.training import Reference

_SMALLEST_DISTANCE = 1e-8  # a log axis has no zero


def after_training(rows: pd.DataFrame, reference: Reference) -> Figure:
    places = rows.place + rows.sync_each.map({True: ", sync_each", False: ""})
    groups = list(rows.sort_values("k", kind="stable").groupby(places))
    figure = Figure(figsize=(9.5, 0.6 + 3.6 * len(groups)), layout="constrained")
    figure.suptitle(scenario_title(rows.iloc[0])[-100:], fontsize=11)
    grid = figure.subplots(len(groups), 2, sharey="col", squeeze=False)
    for (losses, weights), (place, own) in zip(grid, groups, strict=True):
        _draw_the_spread(losses, weights, reference)
        names = in_order(own)
        for position, name in enumerate(names):
            some = own[own.strategy == name]
            shift = 0 if name == FULL_BATCH else position - (len(names) - 1) / 2
            k, is_correct = some.k.astype(float) * 1.06**shift, some.verdict == "pass"
            full = some.held_out_loss - some.loss_gap
            bars = full + some.loss_gap_low, full + some.loss_gap_high
            losses.vlines(k, *bars, some.look.iloc[0][0], lw=1)
            draw_series(losses, some, k, some.held_out_loss, is_correct, size=7)
            if (name, some.ranks.iloc[0]) != (FULL_BATCH, 1):
                distances = some.weight_distance.clip(lower=_SMALLEST_DISTANCE)
                draw_series(weights, some, k, distances, is_correct, size=7)
        for axes in (losses, weights):
            doubling_axis(axes, sorted(set(rows.k)))
            axes.set_xlim(rows.k.min() / 1.4, rows.k.max() * 1.4)
            axes.set_xlabel(f"k, on {place}")
        losses.set_ylabel("held-out loss")
        losses.ticklabel_format(axis="y", useOffset=False)
        weights.set(yscale="log", ylabel="distance from the full batch's weights")
        weights.yaxis.set_major_formatter(FuncFormatter(_percent))
        weights.yaxis.set_minor_locator(NullLocator())
    low, high = grid[0][1].dataLim.intervaly
    if 0 < low <= high:  # at least two powers of ten, so that the axis has labels
        grid[0][1].set_ylim(min(low / 3, high / 100), high * 5)
    add_legend(figure, rows)
    return figure


def _draw_the_spread(losses: Axes, weights: Axes, reference: Reference) -> None:
    middle, spread = fmean(reference.losses), reference.loss_spread
    losses.axhline(middle, color="black", lw=1)
    losses.set_title("line: the full batch" + ("; band: its spread between seeds" * (spread > 0)))
    if spread > 0:
        losses.axhspan(middle - spread, middle + spread, color="#0000001c", lw=0)
    if reference.weight_spread > 0:
        weights.axhline(reference.weight_spread, color="black", lw=1, ls="--")
        weights.set_title("dashed: the full batch with another seed")


def _percent(value: float, _: object) -> str:
    return f"{100 * value:,g}%" if value >= 1e-3 else f"{value:.0e}"
