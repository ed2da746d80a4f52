"""The look that all plots share, and a plot's place on a page."""

from dataclasses import dataclass
from typing import Any

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a file's name stays a $
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Plot:
    path: str  # inside the output folder
    title: str
    caption: str
