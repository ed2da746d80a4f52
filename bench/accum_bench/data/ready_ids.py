"""Rows that are tokenized already: their labels, their masks and the sequences packed in them."""

from itertools import accumulate, pairwise

from accum_bench.data.examples import NO_TARGET, Tokens
from accum_bench.data.shapes import MASKS
from accum_bench.data.values import Fields, is_missing, list_in, switch_in

_MOST_IDS = 2**31


def sequences_in(row: Fields, place: str) -> list[Tokens]:
    """The sequences of a packed row do not see each other, so each becomes a row of its own."""
    ids = numbers_in(row, "input_ids")
    labels, attended = (for_each_id(row, name, ids) for name in ("labels", "attention_mask"))
    shifted = [] if labels else for_each_id(row, "shift_labels", ids)
    labels = [NO_TARGET, *shifted[:-1]] if shifted else labels
    require_ids(ids, [*labels, *shifted[-1:]])
    labels = labels or ids
    for name in MASKS:
        if not is_missing(value := row.pop(name, None)):
            _require_length(mask := list_in(value, name), name, ids)
            labels = [
                label if bit == 1 or (bit != 0 and switch_in(bit, name)) else NO_TARGET
                for label, bit in zip(labels, mask, strict=True)
            ]
    sequences = []
    for start, end in pairwise([0, *_starts(row, ids, attended), len(ids)]):
        real = [n for n in range(start, end) if not attended or attended[n]]
        sequence = Tokens([ids[n] for n in real], [labels[n] for n in real], place)
        if shifted and real and (last := shifted[real[-1]]) != NO_TARGET:
            sequence.ids.append(last)  # a target needs a position of its own here
            sequence.labels.append(last)
        sequences.append(sequence)
    return [each for each in sequences if each.ids] or sequences[:1]


def _starts(row: Fields, ids: list[int], attended: list[int]) -> list[int]:
    """Where each sequence but the first begins."""
    for name in ("seq_lengths", "cu_seqlens"):
        if given := numbers_in(row, name):
            ends = list(accumulate(given)) if name == "seq_lengths" else given
            is_whole = ends[-1] == len(ids) or (attended and not any(attended[ends[-1] :]))
            if not is_whole or ends[-1] > len(ids) or [0, *ends] != sorted([0, *ends]):
                raise ValueError(
                    f"{name!r} does not divide the {len(ids)} input_ids into sequences. "
                    "Pack the rows again after any cut."
                )
            row.pop("position_ids", None)
            return ends[:-1]
    if len(set(attended)) > 2 or max(attended, default=0) > 1:  # it numbers the sequences
        row.pop("position_ids", None)
        return [n for n in range(1, len(ids)) if attended[n] != attended[n - 1]]
    positions = for_each_id(row, "position_ids", ids)
    real = [n for n in range(len(positions)) if not attended or attended[n]]
    if any(positions[b] not in (positions[real[0]], positions[a] + 1) for a, b in pairwise(real)):
        raise ValueError(
            "'position_ids' skip or repeat positions, which a run cannot follow. "
            "Count each sequence up from 0, or remove the field."
        )
    return [b for a, b in pairwise(real) if positions[b] <= positions[a]]


def require_ids(ids: list[int], labels: list[int]) -> None:
    targets = set(labels) - {NO_TARGET}
    if min(ids, default=0) < 0 or min(targets, default=0) < 0:
        raise ValueError(f"an id is negative. Only a label may be, and then {NO_TARGET}.")
    for name, values in (("input_ids", ids), ("labels", targets)):
        if (largest := max(values, default=0)) >= _MOST_IDS:
            raise ValueError(
                f"the id {str(largest)[:40]} in {name} is past any vocabulary. "
                "Tokenize the row again."
            )


def for_each_id(row: Fields, name: str, ids: list[int]) -> list[int]:
    if name == "attention_mask":  # which is often saved as booleans or as floats
        values = [
            each if type(each) is int and each >= 0 else int(switch_in(each, name))
            for each in list_in(row.pop(name, None), name)
        ]
    else:
        values = numbers_in(row, name)
    if values:
        _require_length(values, name, ids)
    return values


def _require_length(values: list[int], name: str, ids: list[int]) -> None:
    if len(values) != len(ids):
        raise ValueError(
            f"{len(ids)} input_ids, but {len(values)} in {name}. Give it one entry for each id, "
            "or name the columns of text to use."
        )


def numbers_in(row: Fields, name: str) -> list[int]:
    values = list_in(row.pop(name, None), name)
    try:
        return [each if type(each) is int else int(str(each)) for each in values]
    except ValueError:
        raise ValueError(f"the field {name!r} holds something other than whole numbers.") from None
