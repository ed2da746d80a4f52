import io
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accum_impls import pack, split
from accum_impls._batches.bin_packing import packs_by_rank
from accum_impls._batches.packing import rows_of, split_rows
from accum_impls._batches.packs import read_pack
from tests.support.packs import LENGTHS, padded

lengths_lists = st.lists(st.integers(1, 40), min_size=1, max_size=40)


def first_fit(lengths, budget):
    rooms = []
    for length in sorted(lengths, reverse=True):
        place = next((n for n, room in enumerate(rooms) if room >= length), len(rooms))
        rooms[place : place + 1] = [[*rooms, budget][place] - length]
    return len(rooms)


@given(lengths=lengths_lists, budget=st.integers(1, 120), ranks=st.integers(1, 4))
def test_every_row_lands_once_within_the_budget_and_in_few_passes(lengths, budget, ranks):
    by_rank = packs_by_rank(lengths, budget, ranks)
    packs = [each for own in by_rank for each in own]
    assert sorted(row for each in packs for row in each) == list(range(len(lengths)))
    assert all(len(each) == 1 or 0 < sum(lengths[r] for r in each) <= budget for each in packs)
    assert max(map(len, by_rank)) <= -(-first_fit(lengths, budget) // ranks)


@given(lengths=st.lists(st.integers(2, 9), min_size=1, max_size=6))
def test_no_assignment_of_a_few_rows_has_fewer_passes(lengths):
    def fits(bins):
        return all(sum(n for n, b in zip(lengths, bins, strict=True) if b == e) <= 10 for e in bins)

    fewer = len(packs_by_rank(lengths, 10, 1)[0]) - 1
    assert not any(map(fits, product(range(fewer), repeat=len(lengths))))


def test_it_beats_first_fit_and_levels_its_packs():
    lengths = [5, 4, 4, 3, 2, 2]
    assert (first_fit(lengths, 10), len(packs_by_rank(lengths, 10, 1)[0])) == (3, 2)
    assert [len(each) for each in packs_by_rank([1] * 12, 10, 1)[0]] == [6, 6]


def test_ranks_get_the_same_tokens():
    lengths = torch.randint(5, 200, (64,)).tolist()
    shares = [pack(padded(lengths), 1024, rank=rank, ranks=4) for rank in range(4)]
    tokens = [sum(each["input_ids"].numel() for each in own) for own in shares]
    assert (sum(tokens), len(set(map(len, shares)))) == (sum(lengths), 1)
    assert max(tokens) < 1.02 * min(tokens)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_positions", [False, True])
def test_the_padded_batch_can_be_made_again_also_from_a_stored_pack(side, has_positions):
    batch = padded(side=side)
    if has_positions:
        batch["position_ids"] = batch["attention_mask"].cumsum(1) * batch["attention_mask"] * 2
    before = {name: each.clone() for name, each in batch.items()}
    (piece,) = pack(batch | {"note": "shared"}, 100)
    assert piece["input_ids"].shape == (1, sum(LENGTHS))
    torch.save(piece, stored := io.BytesIO())
    again = read_pack(torch.load(io.BytesIO(stored.getvalue()))).padded()
    assert again.pop("note") == "shared"
    torch.testing.assert_close([again, batch], [before, before], rtol=0, atol=0)


def test_a_pack_is_what_transformers_collator_makes():
    collator = pytest.importorskip("transformers").DataCollatorWithFlattening
    batch = padded()
    rows = [
        {name: batch[name][row, :length] for name in ("input_ids", "labels")}
        for row, length in enumerate(LENGTHS)
    ]
    due, (piece,) = collator(return_flash_attn_kwargs=True)(rows), pack(batch, 100)
    torch.testing.assert_close({name: piece[name] for name in due}, due)
    assert [*map(rows_of, pack(due, 40))] == [*map(rows_of, pack(batch, 40))]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda b: b.update(pixel_values=torch.ones(8, 3, 2)), "pixel_values"),
        (lambda b: b.update(labels=b["input_ids"]), "lies on padding"),
        (lambda b: b["labels"][1, -3:].fill_(7), "first token after left padding"),
        (lambda b: (b["attention_mask"][0, 8].zero_(), b["labels"][0].fill_(-100)), "mask has"),
        (lambda b: b["input_ids"][1, 0].fill_(7), "several values"),
    ],
)
def test_a_batch_that_packing_would_change_stays_padded(change, cause):
    change(batch := padded(side="left"))
    with pytest.warns(UserWarning, match=cause):
        pieces = pack(batch, 40)
    assert sum(len(each["attention_mask"]) for each in pieces) == len(LENGTHS)


def test_a_pack_is_cut_between_its_rows_only():
    (piece,) = pack(padded(), 100)
    assert [read_pack(each).lengths for each in split_rows(piece, 5)] == [LENGTHS[:5], LENGTHS[5:]]
    with pytest.raises(ValueError, match="packed already"):
        split(piece, 1)
    with pytest.raises(ValueError, match="cut or padded"):
        read_pack(
            piece | {name: piece[name][:, :9] for name in ("input_ids", "labels", "position_ids")}
        )


@pytest.mark.parametrize(
    ("batch", "budget", "cause"),
    [
        (torch.ones(2, 3), 9, "input_ids"),
        ({"x": torch.ones(2, 3)}, 9, "input_ids"),
        ({}, 0, "max_"),
    ],
)
def test_bad_input(batch, budget, cause):
    with pytest.raises(ValueError, match=cause):
        pack(batch, budget)
