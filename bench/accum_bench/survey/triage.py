"""Whose doing a failure is: a bug, documented or designed behaviour, or the model's own limit."""

from typing import NamedTuple

from accum_bench.survey.records import Cell, Entrant

BUG, DOCUMENTED, BY_DESIGN, OF_THE_MODEL = "bug", "documented", "by design", "the model's limit"
_TRAINERS = ("transformers", "trl")


class Standing(NamedTuple):
    kind: str
    why: str


def standing_of(entrant: Entrant, cell: Cell) -> Standing:
    if cell.cause == "batch_coupled" and "never divided" in cell.explanation:
        return Standing(BUG, "No split of a balance loss is exact, but it need not grow with k.")
    if cell.cause == "batch_coupled":
        return Standing(OF_THE_MODEL, "No framework can do better without a second forward pass.")
    if entrant.framework in _TRAINERS:
        return _of_a_trainer(entrant, cell)
    if cell.cause == "mean_of_means" and entrant.framework == "accelerate":
        return Standing(
            DOCUMENTED, "Its guide to gradient accumulation has a section on rows of unequal size."
        )
    if cell.cause == "mean_of_means":
        return Standing(BY_DESIGN, "It averages the losses that it is given, and sees no counts.")
    if cell.cause == "short_window" and cell.error is None:
        return Standing(BY_DESIGN, "It steps on every k-th micro-batch, across epochs too.")
    if cell.cause == "short_window":
        return Standing(BY_DESIGN, "It steps at the epoch's end, but always divides by k.")
    return Standing("unreviewed", "We have not seen this one before. Please report it.")


def _of_a_trainer(entrant: Entrant, cell: Cell) -> Standing:
    release = tuple(map(int, entrant.versions["transformers"].split(".")[:2]))
    if cell.cause == "short_window":
        return Standing(BUG, "Trainer 5.27 steps on a short window, with the right weight.")
    if cell.cause == "mean_of_means" and release < (4, 46):
        return Standing(BUG, "Trainer began to count the window's targets in 4.46.")
    if cell.cause == "mean_of_means":
        return Standing(
            DOCUMENTED, "Trainer averages means where the model's loss takes no count of targets."
        )
    if cell.cause == "not_divided":
        return Standing(
            BUG,
            "Trainer takes **kwargs in forward to mean that the model divides by the window's "
            "count, and this model ignores that count.",
        )
    if cell.cause == "miscounted_denominator":
        return Standing(BUG, "Trainer guesses from the class's name whether labels are shifted.")
    return Standing("unreviewed", "We have not seen this one before. Please report it.")
