"""Each term of a loss is weighed on its own, at weights that are not the initial ones."""

import pytest

from accum_bench.audit.analysis import coverage

pytestmark = pytest.mark.timeout(200)


def test_right_terms_pass_and_the_weights_behind_a_layer_of_zeros_are_checked(audit):
    found = audit("terms")
    found.verdict.assert_passed()
    down = [pair.reference.first.at_step[0].any() for pair in found.pairs]
    assert down[:2] == [False, True]
    assert not any("no gradient" in each for each in coverage.not_exercised(found))


@pytest.mark.parametrize(
    ("words", "fault", "cause", "term"),
    [
        ("", "whole_drift", "not_divided", "drift"),  # too small for the gradient to show
        ("", "own_boxes", "mean_of_means", "fit"),
        ("own_shares", "", "mean_of_means", "policy"),
        ("", "guards_each_count", "miscounted_denominator", "fit"),
        ("", "whole_decay", "not_divided", "decay"),
        ("", "cools_inside", "moving_state", "spread"),
        ("spread", "", "batch_coupled", "spread"),
        ("root", "", "batch_coupled", "spread"),
        ("floor", "", "batch_coupled", "spread"),  # which the mean stays above
        ("counts_the_prompt", "", "miscounted_denominator", "policy"),
    ],
)
def test_the_one_wrong_term_is_named(audit, words, fault, cause, term):
    verdict = audit("terms", words, fault=fault).verdict
    assert (verdict.verdict, verdict.cause) == ("fail", cause)
    others = {"policy", "drift", "fit", "spread", "decay"} - {term}
    assert f"`{term}`" in verdict.explanation
    assert not any(f"`{each}`" in verdict.explanation for each in others)


@pytest.mark.parametrize(
    ("words", "fault"), [("", "starts_early"), ("frozen_at_first", "")], ids=["term", "layer"]
)
def test_a_switch_that_counts_micro_batches_is_moving_state(audit, words, fault):
    verdict = audit("terms", words, fault=fault).verdict
    assert (verdict.cause, "number of optimizer steps" in verdict.fix) == ("moving_state", True)
