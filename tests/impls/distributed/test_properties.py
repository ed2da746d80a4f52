"""The single-process properties again, under DDP on two ranks."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.impls.strategies.test_properties import DOMAINS, INEXACT
from tests.support.cases import cases, weighting_gap
from tests.support.judging import assert_matches, assert_reports_the_windows_loss, run_case
from tests.support.llamas import judge_tuned, llamas

pytestmark = pytest.mark.timeout(600)
fewer = settings(max_examples=settings().max_examples // 2)


@pytest.mark.parametrize("strategy", DOMAINS)
@fewer
@given(data=st.data())
def test_matches_inside_its_domain(two_ranks, device, strategy, data):
    case = data.draw(cases(DOMAINS[strategy], ranks=2))
    for outcome in two_ranks.run(run_case, case, strategy, device):
        assert_matches(outcome, case)


@fewer
@given(case=cases("any", ranks=2, loss_forms=["chunked_head"]), budget=st.integers(1, 120))
def test_tuned_matches_at_any_token_budget(two_ranks, device, case, budget):
    for outcome in two_ranks.run(run_case, case, "fused", device, budget):
        assert_matches(outcome, case)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
@settings(max_examples=settings().max_examples // 5)
@given(case=llamas)
def test_tuned_is_exact_on_any_llama(two_ranks, device, parallel, case):
    for logic, used, fell_back in two_ranks.run(judge_tuned, case, device, parallel):
        assert (logic < 1e-12, used <= 1, fell_back) == (True, True, False)


@pytest.mark.parametrize("strategy", INEXACT)
@fewer
@given(case=cases("any", ranks=2, loss_forms=["ignore_index", "multiplied_mask"]))
def test_fails_outside_its_domain_but_reports_the_true_loss(two_ranks, device, strategy, case):
    k = min(map(len, case.ranks))  # `naive` waits for ever on ranks with different k
    case = replace(case, ranks=[rank[:k] for rank in case.ranks])
    assume(weighting_gap(case, strategy) > 0.01)
    for outcome in two_ranks.run(run_case, case, strategy, device):
        assert outcome.verdict == "fail"
        assert 1e-4 < outcome.float64_error < float("inf")
        assert_reports_the_windows_loss(outcome, case)
