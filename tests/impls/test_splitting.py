from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accum_impls import split, split_by_tokens
from accum_impls.verify.generated.toy import make_batch

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    names: list
    temperature: float = 0.5


def test_keeps_the_remainder():
    assert [each.tolist() for each in split(torch.arange(10), 4)] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9],
    ]


@pytest.mark.parametrize("container", [tuple, list, lambda values: Pair(*values)])
def test_a_sequence_of_tensors_is_a_set_of_fields(container):
    batch = container([torch.arange(3), -torch.arange(3)])
    last = split(batch, 2)[-1]
    assert type(last) is type(batch)
    assert [each.tolist() for each in last] == [[2], [-2]]


def test_nested_fields_are_cut_and_the_rest_is_shared():
    batch = OrderedDict(
        sample=Sample(torch.arange(3), ["a", "b", "c"]), scale=torch.tensor(2), mode="x", none=None
    )
    last = split(batch, 2)[-1]
    assert type(last) is OrderedDict
    assert (last["sample"].x.tolist(), last["sample"].names) == ([2], ["c"])
    assert (last["sample"].temperature, last["scale"], last["mode"]) == (0.5, 2, "x")
    assert len(batch["sample"].x) == 3


def test_a_batch_encoding_stays_one():
    encoding = pytest.importorskip("transformers").BatchEncoding(make_batch(["tt", "ttt", "t"]))
    for pieces in (split(encoding, 1), split_by_tokens(encoding, 3)):
        assert [type(piece) for piece in pieces] == [type(encoding)] * 3
        assert sum(piece.attention_mask.sum() for piece in pieces) == 6


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=30), budget=st.integers(1, 200))
def test_every_row_arrives_once_whole_and_within_the_budget(lengths, budget):
    batch = make_batch(["t" * length for length in lengths]) | {"row": list(range(len(lengths)))}
    pieces = split_by_tokens(batch, budget)
    assert sorted(row for piece in pieces for row in piece["row"]) == batch["row"]
    for piece in pieces:
        rows, width = piece["input_ids"].shape
        assert width == max(lengths[row] for row in piece["row"])
        assert rows * width <= budget or rows == 1
        assert torch.equal(piece["labels"], batch["labels"][piece["row"], :width])


def test_short_rows_are_not_padded_to_a_long_one():
    pieces = split_by_tokens(make_batch(["tt", "t" * 30, "ttt", "t" * 29]), 120)
    assert [tuple(piece["labels"].shape) for piece in pieces] == [(2, 30), (2, 3)]


def test_a_label_on_padding_survives():
    batch = make_batch(["ttttt", "tt"])
    batch["labels"] = batch["input_ids"]
    assert sum(piece["labels"].numel() for piece in split_by_tokens(batch, 5)) == 10


@pytest.mark.parametrize("lengths", [[1, 4, 2], lambda audio: (audio != 0).sum(1)])
def test_own_lengths_and_trim(lengths):
    audio = torch.tensor([[1, 0, 0, 0], [2, 2, 2, 2], [3, 3, 0, 0]])
    pieces = split_by_tokens(audio, 4, lengths=lengths, trim=lambda x, length: x[:, :length])
    assert [piece.tolist() for piece in pieces] == [[[2, 2, 2, 2]], [[3, 3]], [[1]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split({"x": torch.ones(3), "y": torch.ones(4)}, 2), r"has 3, batch\['y'\] has 4"),
        (lambda: split(torch.ones(3), 0), "rows must be"),
        (lambda: split({"x": 1}, 2), "no tensor"),
        (lambda: split_by_tokens({"x": torch.ones(3, 2)}, 8), "attention_mask"),
        (lambda: split_by_tokens(make_batch(["t"]), 8, lengths=[1, 2]), "2 lengths for"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
