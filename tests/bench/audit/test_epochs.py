"""Where windows end, and how an audit gets to an epoch's last one."""

import pytest

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize(
    ("words", "fault", "said"),
    [
        ("", "from_zero", "The first step has 1 micro-batch, and should have 4."),
        ("", "carries one_counter", "last 8 rows got no step of their own"),
        ("", "one_counter", "This step has 2 micro-batches, and should have 4."),
        ("whole", "fixed_k", "has 2 of 4 micro-batches, and its loss weighs 0.5"),
        ("long slow subset", "carries", "1 of the 601 steps of each epoch"),
        ("long slow stream", "fixed_k", "1 of the 601 steps of each epoch"),
        ("long slow even", "ends_early", "At step 600: This step has 3 micro-batches"),
        ("long in_order", "fixed_k", "1 of the 601 steps of each epoch"),
    ],
)
def test_a_window_of_the_wrong_length_or_weight_fails(audit, words, fault, said):
    verdict = audit("epochs", words, fault=fault).verdict
    assert (verdict.verdict, verdict.cause) == ("fail", "short_window")
    assert said in verdict.explanation


@pytest.mark.parametrize(
    ("words", "fault", "note"),
    [("", "drops", "drops the epoch's last 8 rows"), ("whole", "", "which the reference drops")],
)
def test_rows_that_are_only_dropped_get_a_note(audit, words, fault, note):
    verdict = audit("epochs", words, fault=fault).verdict
    verdict.assert_passed()
    assert note in verdict.notes[0]


def test_the_last_window_of_a_long_epoch_is_compared_after_a_few_steps(audit):
    found = audit("epochs", "long slow")
    found.verdict.assert_passed()
    assert [(pair.step, pair.accumulated.rows) for pair in found.pairs if pair.is_short] == [
        (601, 8)
    ]
    assert found.reference.steps_made < 30


@pytest.mark.parametrize("words", ["own_length", "by_hand"])
def test_a_last_window_that_is_out_of_reach_is_no_pass_and_no_fault(audit, words):
    verdict = audit("epochs", f"long slow {words}").verdict
    assert (verdict.verdict, verdict.cause) == ("inconclusive", "not_exercised")
    assert "--steps 602" in verdict.fix
