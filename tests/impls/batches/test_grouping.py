from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accum_impls import split_by_tokens
from accum_impls._batches.grouping import cheapest_cut, groups_by_rank
from accum_impls.verify._cases.toy_model import make_batch

lengths = st.lists(st.integers(1, 40), min_size=1, max_size=40)
budgets, pass_costs, rank_counts = st.integers(1, 200), st.integers(0, 60), st.integers(1, 4)


@settings(max_examples=300)
@given(lengths, budgets, pass_costs, rank_counts)
def test_the_cut_is_the_cheapest_of_all(lengths, budget, pass_cost, ranks):
    widths = sorted(lengths, reverse=True)

    def cost(start, end):
        fits = end - start <= ranks * max(1, budget // widths[start])
        return (end - start) * widths[start] + ranks * pass_cost if fits else float("inf")

    @cache
    def best(end):
        return min((best(start) + cost(start, end) for start in range(end)), default=0)

    found, bounds = cheapest_cut(widths, budget, pass_cost, ranks)
    assert found == sum(cost(*each) for each in pairwise(bounds)) == best(len(widths))


@given(lengths, budgets, pass_costs, rank_counts)
def test_every_row_goes_to_one_rank_within_the_budget(lengths, budget, pass_cost, ranks):
    shares = groups_by_rank(lengths, budget, pass_cost, ranks)
    groups = [group for share in shares for group in share]
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in groups:
        assert lengths[group[0]] == max(lengths[row] for row in group)
        assert len(group) == 1 or len(group) * lengths[group[0]] <= budget


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_get_the_same_work_from_ragged_rows(ranks):
    batch = make_batch(["t" * (5 + row**2 // 4) for row in range(32)])
    shares = (split_by_tokens(batch, 1024, rank=rank, ranks=ranks) for rank in range(ranks))
    padded = [sum(piece["labels"].numel() for piece in share) for share in shares]
    assert max(padded) <= 1.02 * sum(padded) / ranks


def test_a_budget_is_not_filled_for_nothing():
    assert [len(group) for group in groups_by_rank([100] * 12, 1000, 32, 1)[0]] == [6, 6]


def test_where_a_pass_is_dear_there_are_few():
    ragged = list(range(10, 250, 10))
    assert len(groups_by_rank(ragged, 6000, 32, 1)[0]) > 5
    assert len(groups_by_rank(ragged, 6000, 6000, 1)[0]) == 1
