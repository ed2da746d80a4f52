"""A file's labels, and the classes that a model gets for them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from accum_bench.data.examples import NO_TARGET, Label
from accum_bench.data.values import text_in
from accum_bench.errors import InputError

Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
ONE_CLASS: Problem = "single_label_classification"

_NUMBER = re.compile(r"[+-]?(\d{1,18}([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.ASCII)
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "<na>")
_MOST_CLASSES = 50_000
_MOST_SHOWN = 8
_LARGEST_KEPT = 1000  # numbers from 0 up to here stay the classes' ids, even with gaps


def label_in(value: Any, name: str) -> Label | None:
    """The same for 1, 1.0, "1" and true, and for "Spam " and "spam". None if there is none."""
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and math.isinf(value):
        raise ValueError(f"the field {name!r} holds {value}, which is no label.")
    word = unicodedata.normalize("NFKC", text_in(value, name))
    word = word.strip().casefold().replace("\N{MINUS SIGN}", "-")
    if word in ("true", "false"):
        return int(word == "true")
    if not _NUMBER.fullmatch(word):
        return word or None
    number = float(word.replace(",", "."))
    if number == NO_TARGET:
        return None
    return int(number) if number.is_integer() else number


@dataclass
class Census:
    """The labels of all rows, since only the whole column tells what one of them means."""

    counts: Counter[int | str] = field(default_factory=Counter)
    first_fraction: str = ""  # its place
    first_name: str = ""
    list_lengths: set[int] = field(default_factory=set)

    def add(self, label: Label | None, place: str) -> None:
        if isinstance(label, float):
            self.first_fraction = self.first_fraction or f"{place} has the number {label:g}"
        elif label is not None:
            self.counts[label] += 1
            if isinstance(label, str) and label not in _NO_NUMBER and not self.first_name:
                self.first_name = f"{place} has the name {label[:40]!r}"
        if len(self.counts) > _MOST_CLASSES:
            raise ValueError(
                f"there are over {_MOST_CLASSES:,} different labels. "
                "Name the column of the classes with --label-column."
            )


@dataclass(frozen=True)
class Classes:
    """Without `ids`, a row's label is the target itself: a number, or one for each class."""

    problem: Problem
    size: int
    ids: dict[int | str, int] = field(default_factory=dict)

    def id_of(self, label: Label | None) -> int:
        return self.ids.get(label, NO_TARGET) if isinstance(label, int | str) else NO_TARGET

    def targets_of(self, labels: tuple[Label | None, ...] | None) -> list[float]:
        """Of a whole row. It is empty for a row without a label."""
        if labels is None:
            return []
        if not self.ids:
            numbers = [float(each) for each in labels if isinstance(each, int | float)]
            return numbers if len(numbers) == self.size else []
        own = set(map(self.id_of, labels)) - {NO_TARGET}
        return [*own] if self.problem == ONE_CLASS else [float(n in own) for n in range(self.size)]

    def in_words(self, census: Census) -> str:
        if self.problem == "regression":
            return "The labels are numbers to predict, so the loss is their squared error."
        shown = [f"{label} ({census.counts[label]:,})" for label in [*self.ids][:_MOST_SHOWN]]
        more = f" and {len(self.ids) - len(shown):,} more" if len(self.ids) > len(shown) else ""
        words = f"{self.size:,} classes"
        words += "" if self.problem == ONE_CLASS else ", of which a row can have several"
        words += f"; found: {', '.join(shown)}{more}." if shown else "."
        if self.ids and (others := [str(each) for each in census.counts if each not in self.ids]):
            words += f" Taken as no label: {', '.join(others)}."
        return words


def classes_of(census: Census, known: Mapping[str, int], name: str) -> Classes:
    """`known` are the model's own classes, which are kept if they have a place for every label."""
    if not (census.counts or census.first_fraction):
        raise InputError(f"No row of {name} has a label.")
    if census.first_fraction and census.first_name:
        raise InputError(
            f"The labels are neither all classes nor all numbers: {census.first_fraction}, and "
            f"{census.first_name}."
        )
    counts = census.counts.items()
    names = [rows for label, rows in counts if isinstance(label, str) and label not in _NO_NUMBER]
    numbered = sum(rows for label, rows in counts if isinstance(label, int))
    if names and sum(names) == len(names) < numbered:
        raise InputError(
            f"{census.first_name}, but nearly all labels are numbers. Mend it, or leave it empty."
        )
    size = max(census.list_lengths, default=1)
    if size > 1 and census.list_lengths == {size} and census.counts.keys() <= {0, 1}:
        return Classes("multi_label_classification", size)
    if census.first_fraction and census.list_lengths - {1}:
        raise InputError(
            f"{census.first_fraction} in a list. Such lists need one number from 0 to 1 for each "
            "class, in every row."
        )
    if census.first_fraction or (len(known) == 1 and not census.first_name):
        return Classes("regression", 1)
    if not (labels := _real_labels(census)):
        raise InputError(f"No row of {name} has a label: {next(iter(census.counts))} marks none.")
    problem: Problem = "multi_label_classification" if census.list_lengths - {1} else ONE_CLASS
    by_name = {label_in(each, ""): number for each, number in known.items()}
    numbers = [each for each in labels if isinstance(each, int)]
    is_from_0 = numbers == labels and numbers[0] >= 0
    if len(known) > 1 and all(each in by_name for each in labels):
        return Classes(problem, len(known), {each: by_name[each] for each in labels})
    if is_from_0 and (numbers[-1] < len(known) or numbers[0] == 0 <= numbers[-1] < _LARGEST_KEPT):
        return Classes(problem, max(len(known), numbers[-1] + 1, 2), {n: n for n in numbers})
    return Classes(problem, max(len(labels), 2), {each: n for n, each in enumerate(labels)})


def _real_labels(census: Census) -> list[int | str]:
    """In order. Among numbers, NA is no label. Nor is -1 on the hub, but -1, 0 and 1 are moods."""
    numbers = sorted(each for each in census.counts if isinstance(each, int))
    if census.first_name:
        return [*numbers, *sorted(each for each in census.counts if isinstance(each, str))]
    if numbers[:1] == [-1] and numbers[-1] != 1:
        return [*numbers[1:]]
    return [*numbers]
