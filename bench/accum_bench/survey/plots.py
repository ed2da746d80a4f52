"""The survey's picture: the matrix, or for many models their number by head and verdict."""

from collections import Counter
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from accum_bench.report.plots import STYLE, Plot
from accum_bench.survey.marks import MARKS, Mark, mark_of
from accum_bench.survey.records import Header

PLOT_FILE = "plots/survey.png"
_INCHES = 0.19  # the side of a square


def draw_plot(folder: Path, header: Header, frame: pd.DataFrame, caption: str) -> Plot:
    (folder / "plots").mkdir(exist_ok=True)
    plot = Plot(PLOT_FILE, "Verdicts by framework and model", caption)
    rows = frame[frame.verdict != ""] if header.all_models else frame
    marks = [mark_of(row) for row in rows.itertuples()]
    with mpl.rc_context(STYLE):
        figure = _bars(rows, marks) if header.all_models else _matrix(header, rows, marks)
        handles = [
            Patch(color=each.colour, label=f"{each.letter}  {each.meaning}")
            for each in MARKS.values()
            if each in marks
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / plot.path)
    return plot


def _matrix(header: Header, rows: pd.DataFrame, marks: list[Mark]) -> Figure:
    across, down = max(len(header.scenarios), 4) + 0.9, len(header.ranks) + 0.7
    width, height = across * len(header.entrants), down * len(header.models)
    size = max(8.0, 2.2 + _INCHES * width), 2.0 + _INCHES * height
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    figure.suptitle(f"Does accumulation equal the full batch? ({header.started[:10]})")
    axes = figure.subplots()
    indent = (across - 0.9 - len(header.scenarios)) / 2
    for task, mark in zip(rows.task, marks, strict=True):
        x = task.entrant * across + indent + header.scenarios.index(task.scenario)
        y = task.model * down + header.ranks.index(task.ranks)
        axes.add_patch(Rectangle((x, y), 1, 1, facecolor=mark.colour, edgecolor="white"))
        axes.text(x + 0.5, y + 0.55, mark.letter, color=mark.ink, size=8, ha="center", va="center")
    titles = [each.title.replace(" ", "\n", 2) for each in header.entrants]
    names = [f"{m.name[-40:]}\n{m.head}" for m in header.models]
    axes.set_xticks([across * n + (across - 0.9) / 2 for n in range(len(titles))], titles, size=9)
    axes.set_yticks([down * n + (down - 0.7) / 2 for n in range(len(names))], names, size=8)
    axes.set(xlim=(0, width - 0.9), ylim=(height - 0.7, 0), aspect="equal")
    ranks = " above ".join(map(str, header.ranks))
    axes.set_xlabel(f"Each block, from the left: {', '.join(header.scenarios)}. Ranks: {ranks}.")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    return figure


def _bars(rows: pd.DataFrame, marks: list[Mark]) -> Figure:
    several = rows.title.nunique() > 1
    groups = [(f"{row.title}: " if several else "") + row.head for row in rows.itertuples()]
    names, counts = list(dict.fromkeys(groups))[::-1], Counter(zip(groups, marks, strict=True))
    figure = Figure(figsize=(9, 2 + 0.35 * len(names)), dpi=110, layout="constrained")
    title = "Every architecture that got a verdict"
    figure.suptitle(title if several or rows.empty else f"{title}: {rows.title.iloc[0]}")
    axes = figure.subplots()
    for place, name in enumerate(names):
        left = 0
        for mark in MARKS.values():
            axes.barh(place, counts[name, mark], 0.7, left=left, color=mark.colour)
            left += counts[name, mark]
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("cells (one model, scenario and number of ranks)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(False, axis="y")
    return figure
