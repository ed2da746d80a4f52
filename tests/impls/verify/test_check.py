"""`check` passes what is right, answers honestly where it cannot tell, and changes nothing."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accum_impls import Objective, fused, naive, token_normalized
from accum_impls.verify import _preflight
from studies.calibration import loops, specimens
from tests.support.classifier import (
    BY_ROWS,
    checked,
    classifier,
    count_rows,
    examples,
    mean_loss,
    summed_loss,
)
from tests.support.objectives import plain_loop


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def only_fp32(x):
    if x.dtype != torch.float32:
        raise RuntimeError("this kernel needs fp32")
    return x


def attending(x):
    heads = x.view(-1, 1, 4, 4)
    return F.scaled_dot_product_attention(heads, heads, heads, None, 0.5).flatten(1)


FIXED = torch.eye(16)
HARMLESS = {
    "dropout layer": lambda: nn.Dropout(0.5),
    "dropout function": lambda: Apply(lambda x: F.dropout(x, 0.5, training=True)),
    "attention dropout": lambda: Apply(attending),
    "unused draw": lambda: Apply(lambda x: x + 0 * torch.rand(())),
    "frozen BatchNorm": lambda: nn.BatchNorm1d(16).eval(),
    "casts in a checkpoint": lambda: Apply(
        lambda x: checkpoint(lambda y: F.dropout(y.float().tanh()), x, use_reentrant=False)
    ),
    "a fixed fp32 matrix": lambda: Apply(lambda x: x @ FIXED),
}


@pytest.mark.parametrize("layer", HARMLESS)
def test_correct_code_passes_and_wrong_code_does_not(layer):
    model = classifier(HARMLESS[layer]())
    verdict = checked(model=model, reference=mean_loss)
    assert (verdict.verdict, verdict.cause, bool(verdict)) == ("pass", None, True)
    assert verdict.error < 1e-12
    assert checked(naive, model).cause == "mean_of_means"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_parameters_of_any_dtype_on_any_device(device, dtype):
    x, y = examples()
    model, batch = classifier().to(device, dtype), (x.to(device, dtype), y.to(device))
    checked(model=model, batch=batch).assert_passed()
    assert checked(specimens.is_a_thousandth_too_large, model, batch).cause == "wrong_scale"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_around_the_call_is_judged_in_its_precision(dtype):
    with torch.autocast("cpu", dtype):
        assert {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype] in checked(fused).explanation
        # Its error is within autocast's tolerance, and still is a needless loss.
        assert checked(specimens.accumulates_in_bf16).cause == "precision_loss"


def test_autocast_inside_the_strategy_is_no_fault():
    def mixed(model, pieces, objective):
        for piece in pieces:
            with torch.autocast("cpu", torch.bfloat16):
                loss = objective.loss(model, piece)
            (loss / 12).backward()

    verdict = checked(mixed)
    assert (verdict.verdict, "runs the model in bf16" in str(verdict)) == ("pass", True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("strategy", [token_normalized, fused])
def test_a_scripted_model(strategy):
    model = torch.jit.script(classifier())
    checked(strategy, model).assert_passed()
    assert checked(naive, model).cause == "mean_of_means"


def test_a_strategys_own_sum_of_fp32_class_weights_is_no_fault():
    weights = torch.tensor([0.1, 1, 3, 0.7])

    def own_count(model, pieces, objective):
        total = sum(weights[y].sum() for _, y in pieces)
        loops.accumulate(model, pieces, objective, lambda _: 1 / total)

    objective = Objective(summed_loss, lambda batch: weights[batch[1]].sum())
    checked(own_count, objective=objective).assert_passed()


def test_complex_weights():
    objective = Objective(lambda m, b: m(b[0].to(torch.complex64)).abs().sum(), count_rows)
    checked(model=nn.Linear(6, 4, dtype=torch.complex64), objective=objective).assert_passed()


def test_a_scaler_that_is_ignored_is_a_wrong_scale():
    def ignores_it(model, pieces, objective, scaler=None):
        token_normalized(model, pieces, objective)

    with torch.autocast("cpu", torch.float16):
        verdict = checked(ignores_it)
    assert (verdict.cause, verdict.scale) == ("wrong_scale", pytest.approx(2**-16))


def test_a_bf16_sum_of_many_micro_batches_loses_precision_and_an_fp32_one_does_not():
    x, y = examples(512)
    given = {"model": classifier().bfloat16(), "batch": (x.bfloat16() + 1, y), "rows": 1}
    assert checked(plain_loop, **given).cause == "precision_loss"
    checked(token_normalized, **given).assert_passed()
    checked(lambda *args: loops.in_a_buffer(torch.float32, *args), **given).assert_passed()


def test_a_poor_full_batch_is_inconclusive():
    model = classifier(Apply(lambda x: (x + 300) - 300)).bfloat16()
    x, y = examples()
    verdict = checked(model=model, batch=(x.bfloat16(), y))
    assert (verdict.verdict, verdict.cause) == ("inconclusive", "poor_baseline")


def test_a_model_without_float64_is_never_passed_but_can_fail():
    model = classifier(Apply(only_fp32))
    verdict = checked(model=model)
    assert (verdict.verdict, verdict.cause, bool(verdict)) == (
        "inconclusive",
        "poor_baseline",
        False,
    )
    assert "this kernel needs fp32" in str(verdict)
    assert checked(naive, model).cause == "mean_of_means"


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Apply(lambda x: x + torch.randn_like(x)),
        lambda: Apply(lambda x: x * random.random()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    ],
)
def test_a_loss_that_changes_from_pass_to_pass_is_never_passed_but_can_fail(layer):
    model = classifier(layer())
    verdict = checked(model=model)
    assert (verdict.verdict, verdict.cause) == ("inconclusive", "randomness")
    assert checked(specimens.sums_the_means, model).cause == "not_divided"


@pytest.mark.parametrize(
    ("strategy", "outcome"),
    [
        (token_normalized, nullcontext()),
        (naive, nullcontext()),
        (lambda m, p, o: 1 / 0, pytest.raises(ValueError, match="ZeroDivisionError")),
    ],
)
def test_the_model_the_batch_and_the_random_state_are_left_alone(strategy, outcome):
    model, batch = classifier(nn.BatchNorm1d(16), nn.Dropout(), nn.RReLU()), examples()
    mean_loss(model, batch).backward()
    model[0].bias.grad = None

    def state():
        gradients = [each.grad for each in model.parameters()]
        return [
            model.state_dict(),
            gradients,
            batch,
            torch.get_rng_state(),
            np.random.get_state()[1],
        ]

    def meddling(*args):
        args[1][0][0].mul_(2)
        strategy(*args)

    before, python_state = copy.deepcopy(state()), random.getstate()
    with outcome:
        checked(meddling, model, batch)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert all(module.training for module in model.modules())
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("with_reference", [False, True])
def test_a_full_batch_that_is_too_large_is_taken_in_parts(monkeypatch, with_reference):
    monkeypatch.setattr(_preflight, "_LEAST_BUDGET", 0)
    given = {"batch": examples(60), "rows": 8, "reference": mean_loss if with_reference else None}
    verdict = checked(**given)
    assert verdict
    assert "computed in 7 parts" in str(verdict)
    assert checked(naive, **given).cause == "mean_of_means"
    assert checked(model=classifier(nn.BatchNorm1d(16)), **given).cause == "batch_coupled"


def test_a_pass_says_what_it_could_not_show():
    assert "count was trusted" in str(checked())
    assert checked(reference=mean_loss).notes == ()


def raises(model, pieces, objective):
    raise KeyError("labels")


OWN_MODEL = classifier()


def clears_through_the_optimizer(model, pieces, objective):
    optimizer = torch.optim.SGD(OWN_MODEL.parameters())
    loops.accumulate(model, pieces, objective, lambda _: 1 / 12, optimizer.zero_grad)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strategy": lambda model, pieces: None}, r"\(model, pieces\) has the wrong signature"),
        ({"strategy": "naive"}, "not callable"),
        ({"strategy": raises}, r"raises raised KeyError: 'labels' \(test_check.py, line"),
        ({"objective": Objective(mean_loss, count_rows)}, "a mean where a sum is due"),
        ({"objective": Objective(mean_loss, count_rows), "rows": 12}, "a mean where a sum"),
        ({"objective": Objective(mean_loss, lambda _: 1)}, "a mean where a sum is due"),
        ({"reference": summed_loss}, "reference is a sum"),
        ({"reference": lambda model: 0}, "reference.* raised TypeError"),
        ({"objective": Objective(lambda m, b: m(b[0]), count_rows)}, r"shape \(5, 4\)"),
        ({"objective": Objective(lambda m, b: m(b[0]).sum().item(), count_rows)}, "is a float"),
        ({"objective": Objective(lambda m, b: m(b[0]).sum().detach(), count_rows)}, "no gradient"),
        ({"objective": Objective(summed_loss, lambda b: b["labels"])}, "count raised TypeError"),
        ({"objective": Objective(summed_loss, lambda b: {"rows": 1})}, "has the terms"),
        ({"objective": BY_ROWS.loss}, r"Objective\(loss, count\)"),
        (
            {
                "model": OWN_MODEL,
                "objective": Objective(lambda _, b: summed_loss(OWN_MODEL, b), count_rows),
            },
            "uses your model itself",
        ),
        (
            {"model": OWN_MODEL, "strategy": lambda _, p, o: token_normalized(OWN_MODEL, p, o)},
            "strategy uses your model itself",
        ),
        (
            {"model": OWN_MODEL, "strategy": clears_through_the_optimizer},
            "perhaps through an optimizer",
        ),
        (
            {"batch": [examples()] * 2, "split": list, "objective": Objective(summed_loss, len)},
            "On the whole batch, the loss raised",
        ),
        ({"model": classifier().requires_grad_(False)}, "no parameter that requires"),
        ({"split": 4}, "split= takes a function"),
        ({"split": lambda batch: []}, "no micro-batch"),
    ],
)
def test_what_cannot_be_checked_is_an_error_that_says_why(given, message):
    with pytest.raises(ValueError, match=message):
        checked(**given)
