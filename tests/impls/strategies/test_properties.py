"""Each strategy equals the full batch inside its stated domain, and the first three only there."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.cases import cases, weighting_gap
from tests.support.judging import assert_matches, assert_reports_the_windows_loss, run_case

DOMAINS = {
    "naive": "equal_counts",
    "no_sync": "equal_counts",
    "loss_scaled": "equal_rows",
    "token_normalized": "any",
    "fused": "any",
}
INEXACT = ["naive", "no_sync", "loss_scaled"]


@pytest.mark.parametrize("strategy", DOMAINS)
@given(data=st.data())
def test_matches_inside_its_domain(device, strategy, data):
    case = data.draw(cases(DOMAINS[strategy]))
    assert_matches(run_case(case, strategy, device), case)


@given(case=cases("any", loss_forms=["chunked_head"]), budget=st.integers(1, 120))
def test_tuned_matches_at_any_token_budget(device, case, budget):
    assert_matches(run_case(case, "fused", device, budget), case)


@pytest.mark.parametrize("strategy", INEXACT)
@given(case=cases("any", loss_forms=["ignore_index", "multiplied_mask"]))
def test_fails_outside_its_domain_but_reports_the_true_loss(device, strategy, case):
    assume(weighting_gap(case, strategy) > 0.01)
    outcome = run_case(case, strategy, device)
    assert outcome.verdict == "fail"
    assert 1e-4 < outcome.float64_error < float("inf")
    assert_reports_the_windows_loss(outcome, case)
