"""A right and a wrong script for each real framework."""

from importlib.util import find_spec

import pytest
import transformers

from accum_bench.audit.guard.kinds import PROBE

pytestmark = pytest.mark.timeout(400)
LINE = "accum_impls.make_exact(trainer)"
as_pinned = pytest.mark.skipif(
    transformers.__version__ != "5.27.1", reason="another version may have mended it"
)


def test_trainer_passes_on_a_llama_with_lora_that_is_loaded_in_bf16(audit, device):
    found = audit("with_trainer", f"{device} lora saved bf16")
    found.verdict.assert_passed()
    assert found.marks >= {"off-16_bits", "off-autocast", "off-dropout"}


def test_trainer_keeps_to_one_of_several_gpus_and_saves_without_the_kernels_help(audit):
    found = audit("with_trainer", "several_gpus saved", guards=[PROBE], steps=2)
    found.verdict.assert_passed()
    assert [step.rows_by_rank for step in found.pairs[0].steps] == [[[16]], [[4, 4, 4, 4]]]
    assert "off-data_parallel" in found.marks


@as_pinned
def test_trainer_does_not_divide_on_bert(audit):
    verdict = audit("with_trainer", "bert").verdict
    assert (verdict.verdict, verdict.cause) == ("fail", "not_divided")
    assert verdict.error == pytest.approx(3, rel=1e-4)
    assert verdict.fix.endswith(LINE)
    audit("with_trainer", "bert", fault="make_exact").verdict.assert_passed()
    audit("with_trainer", "bert", fault="own_loss").verdict.assert_passed()


@as_pinned
def test_a_denominator_that_is_wrong_in_both_runs_is_found(audit):
    found = audit("with_trainer", "gpt2 equal", steps=1)
    assert found.pairs[0].error < 1e-5
    assert found.verdict.cause == "miscounted_denominator"
    assert found.verdict.scale == pytest.approx(11 / 12)
    assert found.verdict.fix.endswith(LINE)
    audit("with_trainer", "gpt2 equal make_exact", steps=1).verdict.assert_passed()


@pytest.mark.parametrize(
    ("package", "script", "words", "fault", "cause"),
    [
        ("trl", "with_trainer", "trl", "", None),
        ("trl", "with_trainer", "trl", "own_mean", "not_divided"),
        ("accelerate", "with_accelerate", "", "", None),
        ("accelerate", "with_accelerate", "", "mean_of_means", "mean_of_means"),
        ("accelerate", "with_accelerate", "", "accumulate", "short_window"),
        ("lightning", "with_lightning", "as_the_fix_says short_epoch", "", None),
        ("lightning", "with_lightning", "", "", "mean_of_means"),
    ],
)
def test_the_verdict(audit, package, script, words, fault, cause):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    verdict = audit(script, words, fault=fault).verdict
    assert (verdict.verdict, verdict.cause) == ("fail" if cause else "pass", cause)
    if cause == "short_window":
        assert "accelerator.sync_gradients" in verdict.fix
    elif cause:
        assert verdict.fix.endswith(
            LINE.replace("trainer", "accelerator") if "acc" in package else LINE
        )
        audit(script, words, fault=f"{fault} make_exact").verdict.assert_passed()
