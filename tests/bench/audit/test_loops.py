"""Plain loops, with every feature and every fault."""

import pytest

from accum_bench.audit import answer
from accum_bench.audit.analysis import coverage
from accum_bench.audit.guard.kinds import OVERLAY

pytestmark = pytest.mark.timeout(400)


def test_a_right_loop_with_every_feature_passes(audit, device):
    found = audit("plain", f"{device} workers fp16 fused two_optimizers compile zeros")
    found.verdict.assert_passed()
    assert found.verdict.error < 2e-6
    assert {(pair.number, pair.reference.first.optimizer) for pair in found.pairs} >= {
        (3, 0),
        (3, 1),
    }
    assert found.marks >= {"off-dropout", "off-autocast", "off-compile", "off-workers"}
    assert [each.partition(":")[0] for each in coverage.not_exercised(found)[:2]] == [
        "several ranks",
        "a short window",
    ]


def test_16_bit_weights_a_late_division_and_a_short_window_pass(audit, device):
    found = audit("plain", f"{device} bf16 divides_late short_epoch")
    found.verdict.assert_passed()
    assert found.verdict.error < 2e-6
    assert "10 = 2 × 4 + 2" in answer.of_two_runs(found).in_words(OVERLAY)
    assert not any("last window" in each for each in coverage.not_exercised(found))


@pytest.mark.parametrize(
    ("words", "fault", "cause"),
    [
        ("by_hand", "mean_of_means", "mean_of_means"),
        ("by_hand", "divided_twice", "divided_twice"),
        ("by_hand", "clears_inside", "gradients_lost"),
        ("by_hand", "clips_inside", "clipped_per_micro_batch"),
        ("by_hand", "schedules_inside", "scheduler_units"),
        ("by_hand", "reversed_when_split", "different_samples"),
        ("by_hand", "seed_from_split", "randomness"),
        ("short_epoch", "fixed_k", "short_window"),
        ("short_epoch", "carries_short", "short_window"),
        ("equal own_clipping flat_at_first", "not_divided", "not_divided"),
        ("equal own_clipping flat_at_first", "clips_inside", "clipped_per_micro_batch"),
        ("equal own_clipping flat_at_first", "schedules_inside", "scheduler_units"),
        ("never_clears", "", "stale_gradients"),
        ("mean_of_means one_is_empty by_hand fp16", "", "non_finite"),
        ("ignores_split", "", "poor_baseline"),
    ],
)
def test_the_cause_is_named(audit, words, fault, cause):
    verdict = audit("plain", words, fault=fault).verdict
    assert verdict.cause == cause
    is_undecided = cause in ("different_samples", "randomness", "poor_baseline")
    assert verdict.verdict == ("inconclusive" if is_undecided else "fail")


def test_equal_lengths_and_a_constant_denominator_pass_but_not_in_silence(audit):
    found = audit("plain", "equal constant")
    found.verdict.assert_passed()
    assert "sums over 176 targets and is divided by 1000" in found.verdict.notes[0]
    assert coverage.not_exercised(found)[0].startswith("unequal lengths:")


def test_a_wrong_reference_is_not_held_up_as_the_model(audit):
    verdict = audit("plain", "a_quarter", steps=1).verdict
    assert verdict.explanation.startswith("The reference is the one that is wrong.")
    assert [each.got for each in verdict.weights] == pytest.approx([w.due for w in verdict.weights])


def test_a_split_reference_shows_the_fault(audit):
    found = audit("plain", "not_divided by_hand", reference_micro_batch=8)
    assert found.verdict.cause == "not_divided"
    assert found.pairs[0].reference.rows_by_rank == [[8, 8]]


def test_sampling_and_noise_are_aligned(audit, device):
    audit("noisy", device, steps=3).verdict.assert_passed()


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("masked_mean", "mean_of_means"),
        ("batch_norm", "batch_coupled"),
        ("negatives", "batch_coupled"),
        ("late_rows whitened", "batch_coupled"),
        ("spectral_norm", "moving_state"),
        ("mixup", "different_samples"),
        ("late_noise", "randomness"),
    ],
)
def test_what_noise_does_not_hide_and_what_it_does(audit, word, cause):
    assert audit("noisy", word, steps=1).verdict.cause == cause


def test_a_penalty_that_is_added_to_each_micro_batch(audit):
    assert audit("noisy", "penalty", steps=2).verdict.cause == "not_divided"


def test_an_optimizer_that_steps_seldom_is_waited_for(audit):
    verdict = audit("noisy", "slow_second", steps=1).verdict
    assert (verdict.cause, verdict.explanation[:25]) == ("wrong_scale", "At step 1 of optimizer 2:")
