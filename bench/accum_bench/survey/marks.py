"""How a cell looks in the matrix. Each has a letter as well as a colour."""

from typing import Any, NamedTuple


class Mark(NamedTuple):
    letter: str
    colour: str  # Okabe and Ito's, which colour-blind readers can tell apart
    ink: str
    meaning: str


MARKS = {
    "pass": Mark("✓", "#d5efe5", "#00694c", "equals the full batch"),
    "not_divided": Mark("K", "#D55E00", "white", "not_divided: k times too large"),
    "miscounted_denominator": Mark("C", "#CC79A7", "black", "miscounted_denominator"),
    "mean_of_means": Mark("M", "#E69F00", "black", "mean_of_means"),
    "short_window": Mark("S", "#F0E442", "black", "short_window"),
    "batch_coupled": Mark("B", "#56B4E9", "black", "batch_coupled: rows interact"),
    "fail": Mark("X", "#000000", "white", "another fault"),
    "refused": Mark("R", "#0072B2", "white", "refused by make_exact, with the cause"),
    "inconclusive": Mark("?", "#999999", "black", "inconclusive"),
    "crash": Mark("!", "#555555", "white", "crashed or timed out"),
    "none": Mark("–", "#eeeeee", "#555555", "not run"),
}


def mark_of(row: Any) -> Mark:
    if row.verdict == "fail":
        return MARKS.get(row.cause, MARKS["fail"])
    return MARKS[row.verdict or ("crash" if row.status in ("crash", "timeout") else "none")]
