"""Schedules as functions of the step, for a reference and for a run with k = 4."""

import math

import pytest

from accum_bench.audit.analysis.learning_rates import _first_astray


def linear(warm_up, length):
    return lambda t: t / warm_up if t < warm_up else max(1 - (t - warm_up) / (length - warm_up), 0)


def cosine(length):
    return lambda t: (1 + math.cos(math.pi * t / length)) / 2


@pytest.mark.parametrize("ahead", [0, 1000], ids=["by hand", "scheduler"])
@pytest.mark.parametrize(
    ("due", "got", "is_wrong", "shows_at_once"),
    [
        (linear(0, 8), linear(0, 7), False, True),
        (cosine(63), cosine(62), False, True),
        (cosine(30), lambda t: cosine(30)(t + 3 / 4), False, True),
        (lambda t: cosine(9)(max(t - 1, 0)), lambda t: cosine(9)(max(t - 1 / 4, 0)), False, True),
        (linear(10, 99), lambda t: linear(10, 99)(t + 31 / 32), False, True),
        (linear(10, 99), lambda t: linear(10, 99)(2 * t), True, True),
        (linear(0, 30), linear(0, 60), True, True),
        (cosine(30), cosine(120), True, True),
        (linear(1, 30), linear(1, 120), True, False),
        (linear(10, 32), linear(10, 128), True, False),
        (lambda t: 0.1 ** (t // 200), lambda t: 0.1 ** (t // 50), True, False),
        (lambda t: 1, lambda t: 0.25, True, True),
    ],
)
def test_only_another_curve_is_wrong(due, got, is_wrong, shows_at_once, ahead):
    curves = [[curve(step) for step in range(3 + ahead)] for curve in (due, got)]
    is_found = _first_astray(*curves, 3) is not None
    # Rates set by hand are known for three steps only, in which the late faults are no faults yet.
    assert is_found == (is_wrong and (shows_at_once or ahead > 0))
