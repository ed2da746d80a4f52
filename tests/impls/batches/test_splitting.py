from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from accum_impls import split, split_by_tokens
from accum_impls.verify._cases.toy_model import make_batch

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
    del batch["noise"]  # which would keep the padding by itself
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


ROWS_BEFORE_COLLATION = {
    "dicts of equal length": lambda row: {"input_ids": torch.arange(6) + row},
    "dicts of any length": lambda row: {"x": torch.ones(row + 1), "y": torch.tensor(row)},
    "images and classes": lambda row: (torch.ones(3, 4, 4) * row, row),
    "ragged tensors": lambda row: torch.arange(row + 1),
    "pairs of texts": lambda row: (f"question {row}", f"answer {row}"),
    "lists of ids": lambda row: [row, row, row],
    "dataclasses": lambda row: Sample(torch.ones(5) * row, [], row),
}


@pytest.mark.parametrize("make", ROWS_BEFORE_COLLATION.values(), ids=ROWS_BEFORE_COLLATION)
def test_a_list_of_rows_is_cut_between_them_and_its_pieces_stay_rows(make):
    rows = [make(row) for row in range(7)]
    pieces = [half for piece in split(rows, 4) for half in split(piece, 2)]
    assert list(map(len, pieces)) == [2, 2, 2, 1]
    assert all(a is b for a, b in zip((r for p in pieces for r in p), rows, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda row: (f"question {row}", f"answer {row}"),
        lambda row: (f"text {row}", row),
        lambda row: {"box": [row + each / 9 for each in range(7)], "label": row},
        lambda row: {"choices": [f"{row}a", f"{row}b"], "label": row},
        lambda row: {"input_ids": [row, 1, 2, 3, 4], "text": str(row)},
        lambda row: ({"x": torch.ones(3) * row}, {"x": torch.ones(2) * row}),
        lambda row: tuple(torch.arange(5) * row for _ in range(4)),
        lambda row: ([torch.ones(2, 2) * row for _ in range(6)], row),
    ],
)
def test_a_loaders_batch_is_cut_as_a_smaller_loader_would_collate(make):
    rows = [make(row) for row in range(7)]
    halves = [half for piece in split(default_collate(rows), 4) for half in split(piece, 2)]
    assert repr(halves) == repr([default_collate(rows[at : at + 2]) for at in range(0, 7, 2)])


def test_the_other_fields_tell_that_a_list_of_tensors_holds_rows():
    images = [torch.ones(3, 2, 2) * row for row in range(5)]
    assert split({"images": images, "labels": torch.arange(5)}, 2)[-1]["images"] == images[4:]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([torch.arange(6)] * 8, "could be 8 rows, or 8 fields of 6 rows"),
        ({"input_ids": [torch.arange(6)] * 3}, r"batch\['input_ids'\] could be 3 rows"),
        ([torch.ones(3, size, 8) for size in (5, 6, 7, 8)], "could be 4 rows, or 4 fields of 3"),
        ([("a", "b", "c")] * 2, "could be 2 rows, or 2 fields of 3"),
        ({"input_ids": torch.ones(1, 9), "cu_seq_lens_q": torch.ones(4)}, "packed already"),
        ({"x": torch.ones(4, 2), "class_weights": torch.ones(4)}, "class_weights .* cannot be cut"),
        ({"x": torch.ones(4), "y": SimpleNamespace(z=torch.ones(4))}, "SimpleNamespace cannot"),
    ],
)
def test_what_cannot_be_told_or_cut_is_refused(batch, message):
    for cut in (split, split_by_tokens):
        with pytest.raises(ValueError, match=message):
            cut(batch, 2)


def padded(lengths, width=12):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 50, mask.shape) * mask, mask


@pytest.mark.filterwarnings("ignore:split_by_tokens keeps the padding")
@pytest.mark.parametrize(
    "names",
    [
        ("rejected_input_ids", "rejected_attention_mask"),
        ("input_ids_j", "attention_mask_j"),
        ("passage", "passage_mask"),
        ("decoder_input_ids",),
    ],
)
@given(lengths=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=9))
def test_no_token_of_a_second_sequence_is_lost(names, lengths):
    first, second = (padded(each) for each in zip(*lengths, strict=True))
    batch = dict(zip(("input_ids", "attention_mask", *names), (*first, *second), strict=False))
    pieces = split_by_tokens(batch, 24)
    for name, whole in batch.items():
        assert sum(piece[name].sum() for piece in pieces) == whole.sum()
    assert all(piece["input_ids"].numel() <= 24 for piece in pieces)


@pytest.mark.parametrize(
    "other",
    [torch.randn(3, 12), torch.eye(12)[:3], torch.ones(3, 1, 12, 12), torch.randn(3, 11)],
    ids=["features", "one-hot", "mask of pairs", "shifted"],
)
def test_a_field_that_is_only_as_wide_as_the_mask_keeps_its_columns(other):
    ids, mask = padded([9, 6, 7])
    with pytest.warns(UserWarning, match=r"keeps the padding, since batch\['other'\]"):
        pieces = split_by_tokens({"input_ids": ids, "attention_mask": mask, "other": other}, 24)
    assert torch.equal(torch.cat([piece["other"] for piece in pieces]), other)
    assert [tuple(piece["input_ids"].shape) for piece in pieces] == [(2, 12), (1, 12)]


def test_a_field_that_ends_with_the_rows_is_trimmed_with_them():
    ids, mask = padded([9, 3, 3])
    batch = {"input_ids": ids, "attention_mask": mask, "advantages": torch.randn(3, 12) * mask}
    assert {piece["advantages"].shape[1] for piece in split_by_tokens(batch, 9)} == {9, 3}


@pytest.mark.parametrize("budget", [12, 24, 99])
def test_a_field_that_may_not_follow_the_rows_keeps_its_order(budget):
    ids, mask = padded([2, 12, 3, 9])
    batch = {"input_ids": ids, "attention_mask": mask, "pixel_values": torch.randn(4, 3, 2, 2)}
    pieces = split_by_tokens(batch, budget)
    assert torch.equal(torch.cat([p["pixel_values"] for p in pieces]), batch["pixel_values"])
    assert all(piece["input_ids"].numel() <= budget for piece in pieces)
    shares = [split_by_tokens(batch, budget, rank=rank, ranks=2) for rank in range(2)]
    assert sum(p["input_ids"].sum() for share in shares for p in share) == ids.sum()
    assert all(shares)


def test_rows_keep_their_order_within_a_piece():
    ids, mask = padded([11, 12, 11, 12])
    (piece,) = split_by_tokens({"input_ids": ids, "attention_mask": mask, "n": [0, 1, 2, 3]}, 99)
    assert piece["n"] == [0, 1, 2, 3]


def test_a_list_is_read_as_often_for_many_pieces_as_for_one():
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    def reads(cut, size):
        names = Counted(["a"] * 200)
        cut({"attention_mask": torch.ones(200, 4), "names": names}, size)
        return names.reads

    for cut in (split, split_by_tokens):
        assert reads(cut, 4) == reads(cut, 800)


def test_a_loaders_worker_cuts_for_the_gpu_that_its_parent_uses(monkeypatch):
    batch = make_batch(["t" * length for length in range(4, 120, 4)])
    on_a_cpu = len(split_by_tokens(batch, 1024))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    on_a_gpu = len(split_by_tokens(batch, 1024))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", object())
    assert len(split_by_tokens(batch, 1024)) == on_a_gpu < on_a_cpu
