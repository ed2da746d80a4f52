"""The rules for what passes."""

import math
from functools import partial

import pytest
import torch

from accum_impls.verify import _policy
from accum_impls.verify._comparison import Distance, compare


def test_the_tolerance_rule():
    baseline = Distance({"large": 1e-3, "zero": 0.0}, oracle_norm=2.0)
    floor = 4 * 2**-8 * 2.0

    def used(**errors):
        return _policy.tolerance_used(Distance(errors, 2.0), baseline, "bf16")

    assert used(large=4e-3 + floor, zero=0) == pytest.approx(1)
    assert used(large=0, zero=3 * floor) == pytest.approx(3)
    assert used(large=0, zero=math.nan) == math.inf


@pytest.mark.parametrize(
    ("error", "more", "verdict"),
    [
        (1e-15, {}, "pass"),
        (1e-7, {}, "pass"),
        (1e-7, {"worst": 2.0}, "fail"),
        (1e-7, {"is_float64_model": True}, "fail"),
        (3e-6, {}, "fail"),
        (3e-6, {"adds_up": False}, "inconclusive"),
        (1e-3, {"adds_up": False}, "fail"),
        (math.nan, {}, "fail"),
    ],
)
def test_logic(error, more, verdict):
    assert _policy.judge_logic(error, **more).verdict == verdict


@pytest.mark.parametrize(
    ("used", "baseline_error", "has_second_baseline", "verdict"),
    [
        (0.9, 1e-7, False, "pass"),
        (1.1, 1e-7, False, "inconclusive"),
        (1.1, 1e-7, True, "fail"),
        (math.inf, 1e-7, False, "fail"),
        (0.2, 0.25, False, "inconclusive"),
        (math.inf, math.inf, True, "inconclusive"),
        (None, None, False, "inconclusive"),
    ],
)
def test_rounding(used, baseline_error, has_second_baseline, verdict):
    judge = partial(_policy.judge_rounding, has_second_baseline=has_second_baseline)
    assert judge(used, baseline_error).verdict == verdict


@pytest.mark.parametrize(
    ("error", "used", "has_pattern", "verdict"),
    [
        (4e-7, 0.2, False, "pass"),
        (1e-5, 5, True, "fail"),
        (1e-2, 5e3, False, "inconclusive"),  # a ReLU may have rounded the other way
        (1e-2, 5e3, None, "fail"),
        (0.1, 5e4, False, "fail"),
        (math.nan, math.inf, False, "fail"),
    ],
)
def test_fp32_alone(error, used, has_pattern, verdict):
    assert _policy.judge_in_fp32(error, used, 4e-7, has_pattern=has_pattern) == verdict


@pytest.mark.parametrize(
    ("error", "width", "has_pattern", "verdict"),
    [
        (3e-7, "fp32", False, "pass"),
        (1e-5, "fp32", False, "needs_float64"),
        (1e-5, "fp32", True, "fail"),
        (0.2, "fp32", False, "fail"),
        (math.nan, "fp32", False, "fail"),
        (1e-15, "fp64", False, "pass"),
        (1e-5, "fp64", False, "fail"),
        (0, "bf16", False, "needs_float64"),
        (0.05, "bf16", True, "needs_float64"),
        (0.5, "bf16", False, "needs_float64"),
        (0.5, "bf16", True, "fail"),
    ],
)
def test_two_runs(error, width, has_pattern, verdict):
    right = torch.ones(3, dtype=torch.float64)
    comparison = compare({"w": right * (1 + error)}, {"w": right})
    assert _policy.judge_two_runs(comparison, width, has_pattern=has_pattern) == verdict
