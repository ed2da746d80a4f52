import subprocess
import sys
import warnings

import pytest
import torch

from accum_impls import fused, split, token_normalized, with_fp32_sums, with_oom_backoff
from tests import ROOT
from tests.support.hungry import SQUARES, Hungry, at_most, mean_square
from tests.support.judging import error_of

UNDER_A_LIMIT = """
import resource, sys, psutil, torch
from accum_impls import split, token_normalized, with_oom_backoff
from tests.support.hungry import SQUARES, Hungry, mean_square
model, batch = Hungry(sys.argv[1]).double(), torch.randn(32, 3).double()
mean_square(model, batch).backward()
right = model.first.weight.grad
model.zero_grad()
model.allocate = lambda rows: len(torch.empty(rows * 2**27, dtype=torch.uint8))
limit = psutil.Process().memory_info().vms + 6 * 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
strategy = with_oom_backoff(token_normalized)
strategy(model, split(batch, 16), SQUARES)
print(strategy.rows, torch.allclose(model.first.weight.grad, right, rtol=1e-12, atol=1e-15))
"""


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_under_a_real_memory_limit(when):
    command = [sys.executable, "-c", UNDER_A_LIMIT, when]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["4", "True"], done.stderr
    assert "Out of memory with 16 rows" in done.stderr


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("inner", [token_normalized, fused])
def test_the_rows_and_the_gradient_stay_and_the_size_is_remembered(device, when, inner):
    batch, strategy = torch.randn(23, 3, device=device).double(), with_oom_backoff(inner)

    def two_windows(model):
        model.allocate = at_most(3, device)
        model.rows_seen.zero_()
        with pytest.warns(UserWarning, match="starts again on the same rows"):
            strategy(model, iter([batch[:2], batch[2:13], batch[13:]]), SQUARES)
        assert (strategy.rows, model.rows_seen) == (3, 23)
        model.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            strategy(model, split(batch, 11), SQUARES)

    assert error_of(two_windows, Hungry(when).to(device), batch, mean_square) < 1e-12


@pytest.mark.filterwarnings("ignore:Out of memory")
@pytest.mark.parametrize(
    "order", [(with_fp32_sums, with_oom_backoff), (with_oom_backoff, with_fp32_sums)]
)
def test_a_failed_attempt_leaves_no_trace_in_the_random_state_or_the_sums(device, order):
    model = Hungry("backward", dropout=0.5).to(device, torch.bfloat16)
    batch, gradients = torch.randn(10, 3).to(model.first.weight), []
    model.allocate = at_most(2, device)
    for pieces in (split(batch, 2), [batch[:2], batch[2:]]):
        torch.manual_seed(1)
        model.zero_grad()
        order[0](order[1](token_normalized))(model, pieces, SQUARES)
        gradients.append(model.last.weight.grad)
    assert torch.equal(*gradients)


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_one_row_that_does_not_fit_is_a_clear_error(device):
    model = Hungry().to(device)
    model.allocate = at_most(0, device)
    with pytest.raises(torch.OutOfMemoryError, match="single row does not fit"):
        with_oom_backoff(token_normalized)(model, [torch.ones(4, 3, device=device)], SQUARES)
    assert model.rows_seen == 0


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        with_oom_backoff(token_normalized)(Hungry(), [torch.ones(4, 5)], SQUARES)


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_starting_again_keeps_an_earlier_gradient():
    model, batch = Hungry("backward"), torch.randn(4, 3)
    token_normalized(model, [batch], SQUARES)
    once, model.allocate = model.last.weight.grad.clone(), at_most(1)
    with_oom_backoff(token_normalized)(model, [batch], SQUARES)
    torch.testing.assert_close(model.last.weight.grad, 2 * once)
