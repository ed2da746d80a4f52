"""What a step does, besides its gradient."""

import pytest

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize(("words", "fault"), [("", "rate_over_k"), ("step_hook", "")])
def test_a_division_in_the_rate_or_in_a_hook_passes(audit, words, fault):
    found = audit("updates", words, fault=fault)
    found.verdict.assert_passed()
    assert "crashed" not in found.marks  # which it does after its loop


@pytest.mark.parametrize(
    ("words", "fault", "cause", "named"),
    [
        ("", "ema_inside", "moving_state", "`shadow["),
        ("", "centre_inside", "moving_state", "`centre`"),
        ("", "baseline_inside", "moving_state", "`baseline`"),
        ("", "syncs_by_micro_batch", "moving_state", "`teacher."),
        ("", "decays_inside", "moving_state", "decays the weights"),
        ("", "decay_times_k", "optimizer_settings", "weight_decay is 0.04"),
        ("", "rate_by_rows", "optimizer_settings", "is 0.025"),
        ("rate_over_k", "same_decay", "optimizer_settings", "in effect it is 0.0025"),
        ("", "clips_inside", "clipped_per_micro_batch", "changed nothing"),
        ("", "clips_the_sum", "wrong_scale", "clipped at 2.5"),
    ],
)
def test_a_step_that_follows_the_split_fails(audit, words, fault, cause, named):
    verdict = audit("updates", words, fault=fault).verdict
    assert (verdict.verdict, verdict.cause) == ("fail", cause)
    assert named in verdict.explanation


@pytest.mark.parametrize(
    ("fault", "cause"), [("", "stale_gradients"), ("clears_each_time", "gradients_lost")]
)
def test_a_generators_loss_has_to_be_kept_from_the_critic(audit, fault, cause):
    verdict = audit("adversaries", fault=fault).verdict
    assert (verdict.cause, "requires_grad" in verdict.fix) == (cause, True)
