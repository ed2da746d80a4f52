"""`check` passes only what it has exercised: other weights, uneven counts, all that is trained."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accum_impls import Objective, causal_lm, fused, loss_scaled, naive, split, token_normalized
from accum_impls.verify._cases.toy_model import make_batch
from studies.calibration import loops
from tests.support.classifier import checked, classifier, count_rows, examples, summed_loss
from tests.support.objectives import plain_loop
from tests.support.pretrained import tiny_model
from tests.support.toy import RAGGED


def kl_to(frozen, model, batch):
    old, new = (each(batch[0]).log_softmax(1) for each in (frozen, model))
    return F.kl_div(old, new, reduction="sum", log_target=True)


def clipped_away(frozen, model, batch):
    ratio = (model(batch[0]).log_softmax(1) - frozen(batch[0]).log_softmax(1)).exp()
    return (ratio - ratio.clamp(0.8, 1.2)).abs().sum()


def with_a_second_term(term, model):
    frozen = copy.deepcopy(model).requires_grad_(False)
    return Objective(
        lambda m, b: {"classes": summed_loss(m, b), "anchor": term(frozen, m, b)},
        lambda b: dict.fromkeys(["classes", "anchor"], len(b[1])),
    )


def never_divides_the_anchor(model, pieces, objective):
    for piece in pieces:
        sums = objective.loss(model, piece)
        (sums["classes"] / 12 + sums["anchor"] / len(piece[1])).backward()


@pytest.mark.parametrize("term", [kl_to, clipped_away])
def test_a_term_without_a_gradient_at_the_given_weights(term):
    model = classifier()
    given = {"model": model, "objective": with_a_second_term(term, model)}
    checked(**given).assert_passed()
    verdict = checked(never_divides_the_anchor, **given)
    assert (verdict.cause, "'anchor'" in verdict.explanation) == ("not_divided", True)
    assert "moved at random" in verdict.notes[0]


def test_a_loss_that_is_at_its_minimum():
    model = classifier()
    objective = Objective(partial(kl_to, copy.deepcopy(model).requires_grad_(False)), count_rows)
    checked(model=model, objective=objective).assert_passed()
    assert checked(naive, model, objective=objective).cause == "mean_of_means"


def test_what_lies_behind_a_layer_of_zeros():
    def forgets_the_first_layer(model, pieces, objective):
        loops.accumulate(model, pieces, objective, lambda _: 1.0)
        for parameter in model[-1].parameters():
            parameter.grad /= 12

    model = classifier()
    nn.init.zeros_(model[-1].weight)
    before = copy.deepcopy(model.state_dict())
    checked(model=model).assert_passed()
    assert checked(forgets_the_first_layer, model).verdict == "fail"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("reach", "verdict"), [(0.1, "pass"), (1e-9, "inconclusive")])
def test_a_loss_that_is_finite_only_near_the_given_weights(reach, verdict):
    model = classifier()
    first = model[0].bias.detach().clone()

    def loss(model, batch):
        room = (reach - (model[0].bias / first - 1).square().sum()).sqrt()
        return summed_loss(model, batch) * room

    assert checked(model=model, objective=Objective(loss, count_rows)).verdict == verdict


def test_a_parameter_without_a_gradient_is_named():
    model = classifier()
    model[0].spare = nn.Parameter(torch.ones(2))
    verdict = checked(model=model)
    assert (verdict.verdict, "no gradient to 0.spare" in str(verdict)) == ("pass", True)


def count_labels(batch):
    return (batch[1] != -100).sum()


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"rows": 12}, "one micro-batch"),
        ({"batch": examples(2), "rows": 1}, "could not be cut unevenly"),
        (
            {
                "batch": (examples()[0], torch.full((12,), -100)),
                "objective": Objective(summed_loss, count_labels),
            },
            "no targets",
        ),
        (
            {
                "objective": Objective(
                    lambda m, b: {"rows": summed_loss(m, b), "rare": 0 * summed_loss(m, b)},
                    lambda b: {"rows": len(b[1]), "rare": 0},
                )
            },
            "no targets for the term 'rare'",
        ),
        ({"objective": Objective(lambda m, b: 0 * summed_loss(m, b), count_rows)}, "is zero"),
    ],
)
def test_what_could_show_no_fault_is_inconclusive(given, reason):
    verdict = checked(**given)
    assert (verdict.verdict, verdict.cause) == ("inconclusive", "not_exercised")
    assert reason in verdict.explanation


def test_one_micro_batch_can_still_fail():
    assert checked(partial(loops.times, 2), rows=12).verdict == "fail"


@pytest.mark.parametrize("rows", [1, 2, 4, 6])
def test_equal_counts_do_not_hide_a_mean_of_means(rows):
    verdict = checked(naive, rows=rows)
    assert (verdict.cause, "were checked too" in str(verdict)) == ("mean_of_means", True)
    checked(loss_scaled, rows=rows).assert_passed()  # right, where each row counts once


@pytest.mark.parametrize("rows", [3, 6])
def test_an_uneven_split_keeps_groups_of_rows_together(rows):
    def loss(model, batch):
        scores, groups = model(batch[0])[:, 0], batch[1]
        return sum(scores[groups == each].logsumexp(0) for each in groups.unique())

    given = {"batch": (examples()[0], torch.arange(12) // 3), "rows": rows}
    checked(objective=Objective(loss, count_rows), **given).assert_passed()
    assert checked(naive, objective=Objective(loss, count_rows), **given).cause == "mean_of_means"


def test_a_strategy_that_needs_equal_sizes_is_not_passed():
    def stacks(model, pieces, objective):
        torch.stack([x for x, _ in pieces])
        naive(model, pieces, objective)

    verdict = checked(stacks, rows=4)
    assert (verdict.cause, "stacks raised" in verdict.explanation) == ("not_exercised", True)


def outside(form):
    head = nn.Linear(4, 4)
    plain = torch.tensor(1.5, requires_grad=True)
    return {
        "module": (head, head.weight),
        "tensor": (lambda logits: logits * plain, plain),
        "checkpoint": (partial(checkpoint, head, use_reentrant=True), head.weight),
    }[form]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("form", ["module", "tensor", "checkpoint"])
def test_a_parameter_outside_the_model_is_checked_and_left_alone(form):
    after, parameter = outside(form)
    parameter.grad = gradient = torch.ones_like(parameter)
    value, address = parameter.detach().clone(), parameter.data_ptr()
    objective = Objective(
        lambda m, b: F.cross_entropy(after(m(b[0])), b[1], reduction="sum"), count_rows
    )
    for strategy in (token_normalized, fused, plain_loop):
        checked(strategy, objective=objective).assert_passed()
    verdict = checked(loops.divides_at_the_end, objective=objective)
    assert (verdict.cause, "outside the model" in verdict.explanation) == ("not_divided", True)
    assert (parameter.grad is gradient, parameter.data_ptr()) == (True, address)
    torch.testing.assert_close(
        (parameter, gradient), (value, torch.ones_like(value)), rtol=0, atol=0
    )


def test_a_frozen_model_with_a_head_outside():
    head, model = nn.Linear(4, 4), classifier().requires_grad_(False)
    objective = Objective(lambda m, b: summed_loss(nn.Sequential(m, head), b), count_rows)
    checked(model=model, objective=objective).assert_passed()
    assert checked(naive, model, objective=objective).cause == "mean_of_means"
    assert head.weight.grad is None


def test_running_statistics_outside_the_model_stay():
    norm = nn.BatchNorm1d(4)
    objective = Objective(lambda m, b: summed_loss(nn.Sequential(m, norm), b), count_rows)
    assert checked(objective=objective).cause == "batch_coupled"
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict(), rtol=0, atol=0)


def test_an_input_that_asks_for_a_gradient_is_not_trained():
    x, y = examples()
    verdict = checked(batch=(x.requires_grad_(), y))
    assert (verdict.verdict, "outside" in str(verdict)) == ("pass", False)


def test_a_refusal_by_causal_lm_is_passed_on_whole():
    model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True)
    batch = make_batch(RAGGED)
    del batch["noise"]
    whole = r"^causal_lm\(\) refuses .* balance loss.*per_micro_batch_statistics=True\)\.$"
    with pytest.raises(ValueError, match=whole):
        checked(model=model, batch=batch, objective=causal_lm(), split=partial(split, rows=2))
