import pytest

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("words", ["masks", "fsdp2"])
def test_two_right_ranks_equal_one_process(audit, device, words):
    found = audit("ranks", f"{device} {words}", ranks=2)
    found.verdict.assert_passed()
    assert [step.rows_by_rank for step in found.pairs[0].steps] == [[[16]], [[4, 4], [4, 4]]]


@pytest.mark.parametrize(
    ("words", "fault", "cause"),
    [
        ("fsdp2", "per_rank", "per_rank_denominator"),
        ("masks", "averaged", "world_size_factor"),  # k is 2 as well
        ("masks", "never_syncs", "not_synced"),
    ],
)
def test_a_fault_of_the_ranks_is_named(audit, words, fault, cause):
    assert audit("ranks", f"cpu {words}", fault=fault, ranks=2).verdict.cause == cause
