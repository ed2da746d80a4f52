"""A generated case as plain data, and as the one line of text that replays it."""

import json
import math
import re
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, get_args

from accum_impls.verify._cases.losses import SINGLE_TERM_FORMS, TWO_TERMS
from accum_impls.verify._cases.toy_model import BLOCKS, LONGEST_ROW, Architecture
from accum_impls.verify._errors import UnusableError
from accum_impls.verify._precision import Precision

MANY_TARGETS = 66_001  # fp16 counts to 65,504, and int16 to 32,767

MicroBatch = tuple[str, ...]  # rows, as make_batch reads them
Window = tuple[tuple[MicroBatch, ...], ...]  # each rank's micro-batches


@dataclass(frozen=True)
class Case:
    windows: tuple[Window, ...]
    model: Architecture = field(default_factory=Architecture)
    loss: str = "ignore_index"
    loss_factor: int = 1  # large gradients bring out clipping
    left_padded: bool = False
    precision: Precision = "fp32"
    seed: int = 0
    repeats: int = 1  # of every row, for more targets than 16 bits can count

    @property
    def ranks(self) -> int:
        return len(self.windows[0])

    @property
    def size(self) -> tuple[int, int, int]:
        rows = [row for window in self.windows for row in rows_of(window)]
        return self.repeats * len(rows), self.repeats * sum(map(len, rows)), len(self.code)

    @property
    def code(self) -> str:
        """JSON with only what differs from the defaults."""
        changed = _changed(self, Case(())) | {"windows": list(map(write_window, self.windows))}
        if "model" in changed:
            changed["model"] = _changed(self.model, Architecture())
        return json.dumps(changed)

    def describe(self) -> list[str]:
        lines = []
        for number, window in enumerate(self.windows, start=1):
            for rank, pieces in enumerate(window):
                place = [f"window {number}"] if len(self.windows) > 1 else []
                if self.ranks > 1:
                    place.append(f"rank {rank}")
                targets = " | ".join(" ".join(str(row[1:].count("t")) for row in p) for p in pieces)
                lines.append(f"{', '.join(place)}: {targets}" if place else targets)
        features = {
            "class weights": self.loss == "class_weights",
            "class weights below 1": self.loss == "small_class_weights",
            f"every row {self.repeats:,} times": self.repeats > 1,
            "two terms": self.loss == TWO_TERMS,
            "a multiplied mask": self.loss == "multiplied_mask",
            "padding on the left": self.left_padded,
            "tied weights": self.model.tied,
            "frozen weights": self.model.frozen,
            "an unused layer": self.model.unused_layer,
        }
        present = [name for name, is_present in features.items() if is_present]
        return lines + ([f"with {', '.join(present)}"] if present else [])


def rows_of(window: Window) -> list[str]:
    return [row for rank in window for piece in rank for row in piece]


def targets_in(window: Window) -> int:
    return sum(row[1:].count("t") for row in rows_of(window))


def with_many_targets(case: Case) -> Case:
    """Its first window with the rows repeated, and a model that is small enough for that."""
    model = replace(case.model, vocabulary=5, width=4, blocks=())
    repeats = math.ceil(MANY_TARGETS / targets_in(case.windows[0]))
    return replace(case, windows=case.windows[:1], model=model, repeats=repeats)


def with_rows_joined(case: Case) -> Case:
    """One row in each micro-batch, with as many targets as its rows had."""

    def join(piece: MicroBatch) -> MicroBatch:
        return (piece[0] + "".join(row[1:] for row in piece[1:]),)

    windows = tuple(tuple(tuple(map(join, rank)) for rank in window) for window in case.windows)
    return replace(case, windows=windows)


def in_two_rows(case: Case) -> list[Case]:
    """For one rank: each pair of neighbouring micro-batches alone, with their rows joined."""
    (pieces,) = with_rows_joined(case).windows[0]
    short = [(piece[0][:LONGEST_ROW],) for piece in pieces]
    return [replace(case, windows=((pair,),)) for pair in pairwise(short)]


def write_window(window: Window) -> str:
    return " / ".join(" | ".join(" ".join(piece) for piece in rank) for rank in window)


def read_window(text: str) -> Window:
    return tuple(
        tuple(tuple(piece.split()) for piece in rank.split("|")) for rank in text.split("/")
    )


def read_case(code: str) -> Case:
    try:
        given = json.loads(code)
        model = Architecture(**given.pop("model", {}))
        windows = tuple(map(read_window, given.pop("windows")))
        case = Case(windows, replace(model, blocks=tuple(model.blocks)), **given)
        is_valid = _is_valid(case)
    except (ValueError, TypeError, KeyError, AttributeError, IndexError):
        is_valid = False
    if not is_valid:
        raise UnusableError("That is not a case to replay. Copy it whole from a failure's message.")
    return case


def _is_valid(case: Case) -> bool:
    pieces = [piece for window in case.windows for rank in window for piece in rank]
    row = re.compile(rf"[t.]{{1,{LONGEST_ROW}}}")
    numbers = case.model.vocabulary, case.model.width, case.loss_factor, case.seed + 1
    return (
        all(len(window) == case.ranks for window in case.windows)
        and case.ranks > 0
        and all(piece and all(map(row.fullmatch, piece)) for piece in pieces)
        and case.loss in (*SINGLE_TERM_FORMS, TWO_TERMS)
        and case.precision in get_args(Precision)
        and set(case.model.blocks) <= BLOCKS.keys()
        and case.model.frozen in (None, "embedding", "lm_head", "blocks")
        and case.model.padding_idx in (None, 0)
        and isinstance(case.repeats, int)
        and 1 <= case.repeats <= MANY_TARGETS
        and all(isinstance(number, int) and number > 0 for number in numbers)
    )


def _changed(value: Any, default: Any) -> dict[str, Any]:
    usual = asdict(default)
    return {name: each for name, each in asdict(value).items() if each != usual[name]}


@dataclass(frozen=True)
class Scope:
    """What a strategy is asked to cope with."""

    precisions: tuple[Precision, ...] = ("fp32",)
    ranks: int = 1
    several_terms: bool = False
    uneven_ranks: bool = False


MANY_MICRO_BATCHES = 67
