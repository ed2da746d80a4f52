"""The survey's picture: the matrix, or for many models their number by head and verdict."""

from collections import Counter
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from accum_bench.report.plots import STYLE, Plot
from accum_bench.survey.marks import MARKS, mark_of
from accum_bench.survey.records import Header
from accum_bench.survey.table import with_make_exact

PLOT_FILE = "plots/survey.png"
_INCHES = 0.19  # the side of a square


def draw_plot(folder: Path, header: Header, frame: pd.DataFrame, caption: str) -> Plot:
    (folder / "plots").mkdir(exist_ok=True)
    plot = Plot(PLOT_FILE, "Verdicts by framework and model", caption)
    rows = frame[frame.verdict != ""] if header.all_models else frame
    panels = {"As it is": rows, "With accum_impls.make_exact(trainer)": with_make_exact(rows)}
    panels = {title: each for title, each in panels.items() if len(each) or each is rows}
    marks = {mark_of(row) for each in panels.values() for row in each.itertuples()}
    with mpl.rc_context(STYLE):
        figure = _bars(panels) if header.all_models else _matrices(header, panels)
        handles = [
            Patch(color=each.colour, label=f"{each.letter}  {each.meaning}")
            for each in MARKS.values()
            if each in marks
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / plot.path)
    return plot


def _matrices(header: Header, panels: dict[str, pd.DataFrame]) -> Figure:
    across, down = max(len(header.scenarios), 4) + 0.9, len(header.ranks) + 0.7
    columns = [sorted({each.entrant for each in rows.task}) for rows in panels.values()]
    widths = [across * max(len(each), 1) for each in columns]
    size = max(8.0, 2.4 + _INCHES * sum(widths)), 2.6 + _INCHES * down * len(header.models)
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    figure.suptitle(f"Does accumulation equal the full batch? ({header.started[:10]})")
    layout = {"width_ratios": widths, "wspace": 0.06}
    grid = figure.subplots(1, len(panels), gridspec_kw=layout, sharey=True, squeeze=False)[0]
    for axes, (title, rows), entrants in zip(grid, panels.items(), columns, strict=True):
        _matrix(axes, header, rows, entrants, (across, down), is_alone=len(panels) == 1)
        axes.set_title(title if len(panels) > 1 else "", size=10, weight="bold", y=1, pad=44)
    ranks = " above ".join(map(str, header.ranks))
    grid[0].set_xlabel(f"Each block, from the left: {', '.join(header.scenarios)}. Ranks: {ranks}.")
    return figure


def _matrix(
    axes: Axes,
    header: Header,
    rows: pd.DataFrame,
    entrants: list[int],
    block: tuple[float, float],
    is_alone: bool,
) -> None:
    across, down = block
    width, height = across * max(len(entrants), 1), down * len(header.models)
    indent = (across - 0.9 - len(header.scenarios)) / 2
    for task, mark in zip(rows.task, map(mark_of, rows.itertuples()), strict=True):
        x = entrants.index(task.entrant) * across + indent + header.scenarios.index(task.scenario)
        y = task.model * down + header.ranks.index(task.ranks)
        axes.add_patch(Rectangle((x, y), 1, 1, facecolor=mark.colour, edgecolor="white"))
        axes.text(x + 0.5, y + 0.55, mark.letter, color=mark.ink, size=8, ha="center", va="center")
    titles = [header.entrants[each].title.replace(" ", "\n", 2) for each in entrants]
    names = [f"{m.name[-40:]}\n{m.head}" for m in header.models]
    axes.set_xticks([across * n + (across - 0.9) / 2 for n in range(len(titles))], titles, size=9)
    axes.set_yticks([down * n + (down - 0.7) / 2 for n in range(len(names))], names, size=8)
    axes.set(xlim=(0, width - 0.9), ylim=(height - 0.7, 0), aspect="equal" if is_alone else "auto")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)


def _bars(panels: dict[str, pd.DataFrame]) -> Figure:
    everything = next(iter(panels.values()))
    several = everything.title.nunique() > 1

    def groups(rows: pd.DataFrame) -> list[str]:
        return [(f"{row.title}: " if several else "") + row.head for row in rows.itertuples()]

    names = list(dict.fromkeys(groups(everything)))[::-1]
    figure = Figure(figsize=(10, 2.2 + 0.35 * len(names)), dpi=110, layout="constrained")
    title = "Every architecture that got a verdict"
    figure.suptitle(title if several or not names else f"{title}: {everything.title.iloc[0]}")
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        counts = Counter(zip(groups(rows), map(mark_of, rows.itertuples()), strict=True))
        for place, name in enumerate(names):
            left = 0
            for mark in MARKS.values():
                axes.barh(place, counts[name, mark], 0.7, left=left, color=mark.colour)
                left += counts[name, mark]
        axes.set_title(title if len(panels) > 1 else "", size=10)
        axes.set_yticks(range(len(names)), names)
        axes.set_xlabel("cells (one model, scenario and number of ranks)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="y")
    return figure
