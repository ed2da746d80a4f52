"""The terms of a pass as the script sees them, once backward has given each its weight."""

import math

import torch

from .records import TermRecord
from .terms import IN_FP32, Reading


def records_of(readings: list[Reading]) -> list[TermRecord]:
    """After backward. Joins what is one term to the script, and several in torch's graph."""
    found = list(filter(_weigh, readings))
    for join in (_join_smoothing, _join_mixup):
        kept: list[Reading] = []
        for reading in found:
            alike = (each for each in kept[::-1] if each.logits and each.logits == reading.logits)
            if not any(join(each, reading) for each in alike):
                kept.append(reading)
        found = kept
    records: list[TermRecord] = []
    for reading in found:
        if not any(_join_chunks(each, reading.record) for each in records):
            records.append(reading.record)
    return records


def _weigh(reading: Reading) -> bool:
    """False for a term that backward did not run."""
    if reading.arrived is None:
        return False
    record, items, weight = reading.record, reading.items, abs(float(reading.arrived))
    noise = 4 * torch.finfo(reading.arrived.dtype).eps
    if noise > IN_FP32:  # a loss in 16 bits rounds its weight, and the constants are exact
        exact = abs(math.prod(reading.term.constants))
        is_exact = math.isclose(weight, exact, rel_tol=noise)
        weight, record["noise"] = (exact, IN_FP32) if is_exact else (weight, noise)
    record["weight"] = weight * abs(math.prod(items.inner)) / items.divisor if items.divisor else 0
    return True


def _join_smoothing(first: Reading, other: Reading) -> bool:
    """Label smoothing moves a share of each target's weight to all classes."""
    if not first.items.classes == 1 < other.items.classes:
        return False
    ours, theirs = first.record, other.record
    if next(iter(ours["counts"].values())) in theirs["counts"].values():
        ours["weight"] += theirs["weight"] * other.items.classes
    else:  # with class weights that share is no one number, and is what the first term lacks
        ours["weight"] /= _own_factor(ours, theirs) or 1
    ours["constants"] = [each for each in ours["constants"] if each in theirs["constants"]]
    return True


def _join_mixup(first: Reading, other: Reading) -> bool:
    """It splits each row's weight between two targets, in shares that add up to 1."""
    ours, theirs = first.record, other.record
    shares = _own_factor(ours, theirs) + _own_factor(theirs, ours)
    if ours["kind"] != theirs["kind"] or not math.isclose(shares, 1, rel_tol=IN_FP32):
        return False
    ours["weight"] += theirs["weight"]
    ours["constants"] = [each for each in ours["constants"] if each in theirs["constants"]]
    return True


def _own_factor(ours: TermRecord, theirs: TermRecord) -> float:
    return math.prod(each for each in ours["constants"] if each not in theirs["constants"])


def _join_chunks(first: TermRecord, other: TermRecord) -> bool:
    """The chunks of one sum have one weight. Means of equal counts stay several terms."""
    if first["kind"] != other["kind"] or first["form"] != other["form"]:
        return False
    is_empty = not all(any(each["counts"].values()) for each in (first, other))
    if first["name"] and other["name"] and first["name"] != other["name"] and not is_empty:
        return False
    if not is_empty and not math.isclose(first["weight"], other["weight"], rel_tol=first["noise"]):
        return False
    if first["form"] != "sum":
        return True
    own = {name: count / first["pieces"] for name, count in first["counts"].items()}
    is_alike = own == other["counts"]
    if first["is_mean"] and is_alike:
        return False
    first["pieces"] = first["pieces"] + 1 if is_alike else 1
    first["weight"] = first["weight"] if any(own.values()) else other["weight"]
    first["counts"] = {n: c + other["counts"].get(n, 0) for n, c in first["counts"].items()}
    first["coupling"] = first["coupling"] or other["coupling"] or first["coupling"]
    return True
