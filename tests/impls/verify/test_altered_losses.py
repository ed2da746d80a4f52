"""Faults that the user's own split or loss hides, and causes that take another run to name."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accum_impls import Objective, loss_scaled, token_normalized
from tests.support.classifier import (
    checked,
    classifier,
    count_rows,
    examples,
    mean_loss,
    summed_loss,
)


def ragged(*lengths):
    return *examples(len(lengths)), torch.tensor(lengths)


def summed_by_length(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none") @ batch[2].float()


BY_LENGTH = Objective(summed_by_length, lambda batch: batch[2].sum())


def with_a_term(term, count=count_rows):
    return Objective(
        lambda m, b: {"classes": summed_loss(m, b), "extra": term(m, b)},
        lambda b: {"classes": len(b[1]), "extra": count(b)},
    )


def dividing_extra_by(denominator):
    def strategy(model, pieces, objective):
        rows = sum(map(count_rows, pieces))
        for piece in pieces:
            sums = objective.loss(model, piece)
            (sums["classes"] / rows + sums["extra"] / denominator).backward()

    return strategy


def loop(model, pieces, objective, after_each=lambda _: None, denominator=12):
    for piece in pieces:
        (objective.loss(model, piece) / denominator).backward()
        after_each(model)


def clip(model, limit):
    nn.utils.clip_grad_norm_(model.parameters(), limit)


def test_rows_that_interact_in_a_parameter_outside_the_model():
    scale = nn.Parameter(torch.tensor(0.5))

    def loss(model, batch):
        return summed_loss(model, batch) + 0.01 * scale * batch[0].sum().square()

    verdict = checked(objective=Objective(loss, count_rows))
    assert (verdict.cause, "outside the model" in verdict.explanation) == ("batch_coupled", True)


def test_a_mean_with_a_count_of_one_fails_and_a_constant_passes():
    mean = with_a_term(lambda m, b: m(b[0]).square().mean(), lambda _: 1)
    verdict = checked(objective=mean, rows=4)
    assert (verdict.verdict, "'extra' is a mean" in verdict.explanation) == ("fail", True)
    decay = with_a_term(lambda m, _: m[0].weight.square().sum(), lambda _: 1)
    checked(objective=decay, rows=4).assert_passed()


@pytest.mark.parametrize("lengths", [(2, 2, 1, 3), (4, 1, 7), (2, 2, 2, 2, 1, 3)])
def test_ragged_rows_show_a_weighting_by_rows(lengths):
    given = {"batch": ragged(*lengths), "objective": BY_LENGTH}
    given["split"] = lambda b: [[x[:-2] for x in b], [x[-2:] for x in b]]
    assert checked(loss_scaled, **given).cause == "mean_of_means"
    verdict = checked(**given)
    assert (verdict.verdict, "follow the number of rows" in str(verdict)) == ("pass", False)


def test_equal_rows_get_a_note():
    verdict = checked(loss_scaled, batch=ragged(3, 3, 3, 3), objective=BY_LENGTH, rows=2)
    assert (verdict.verdict, "follow the number of rows" in str(verdict)) == ("pass", True)


def test_a_mean_over_targets_times_the_rows():
    objective = Objective(lambda m, b: summed_by_length(m, b) / b[2].sum() * len(b[1]), count_rows)
    verdict = checked(batch=ragged(1, 5, 4, 2, 3, 3), objective=objective, rows=2)
    assert verdict.cause == "miscounted_denominator"


@pytest.mark.parametrize(
    "term", [lambda m, b: (m(b[0]) - 99).relu().sum(), lambda m, b: 0.0 * summed_loss(m, b)]
)
def test_the_weight_of_a_term_that_never_has_a_gradient(term):
    checked(objective=with_a_term(term)).assert_passed()
    verdict = checked(dividing_extra_by(1), objective=with_a_term(term))
    assert (verdict.cause, "stand-in" in str(verdict)) == ("not_divided", True)


def test_zeros_for_an_unused_parameter_pass_with_a_true_note():
    def strategy(model, pieces, objective):
        model[0].spare.grad = torch.zeros_like(model[0].spare)
        token_normalized(model, pieces, objective)

    model = classifier()
    model[0].spare = nn.Parameter(torch.ones(2))
    verdict = checked(strategy, model)
    assert (verdict.verdict, "None and zeros both pass" in str(verdict)) == ("pass", True)


def test_clipping_after_the_window():
    def strategy(model, pieces, objective, limit):
        token_normalized(model, pieces, objective)
        clip(model, limit)

    verdict = checked(partial(strategy, limit=0.01))
    assert (verdict.cause, "clipped to a norm of 0.01" in str(verdict)) == ("wrong_scale", True)
    checked(partial(strategy, limit=100)).assert_passed()


@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_inside_the_window_fails_whether_or_not_it_bites(limit):
    verdict = checked(partial(loop, after_each=partial(clip, limit=limit)))
    assert (verdict.cause, "out of the strategy" in verdict.fix) == (
        "clipped_per_micro_batch",
        True,
    )


def test_one_count_for_two_terms():
    objective = with_a_term(lambda m, b: m(b[0]).square().sum(), lambda b: 4 * len(b[1]))
    verdict = checked(dividing_extra_by(12), objective=objective, rows=4)
    assert (verdict.cause, "'extra' counts 48" in str(verdict)) == ("miscounted_denominator", True)


def test_a_reference_that_lacks_a_term():
    objective = with_a_term(lambda m, b: m(b[0]).square().sum())
    verdict = checked(objective=objective, reference=mean_loss)
    assert verdict.explanation == "The reference lacks the objective's term 'extra'."


def test_a_constant_that_equals_k():
    def strategy(model, pieces, objective):
        loop(model, pieces, objective, denominator=3 * sum(map(count_rows, pieces)))

    assert checked(strategy).cause == "wrong_scale"


def test_weights_or_a_teacher_that_move_with_each_micro_batch():
    teacher = classifier().requires_grad_(False)
    before = copy.deepcopy(teacher.state_dict())
    objective = Objective(lambda m, b: (m(b[0]) - teacher(b[0])).square().sum(), count_rows)

    def follow(model):
        teacher[0].weight.mul_(0.9).add_(model[0].weight.detach(), alpha=0.1)

    def step(model):
        model[0].weight.data -= 0.1 * model[0].weight.grad

    def follows_once(model, pieces, objective):
        loop(model, pieces, objective)
        follow(model)

    for move in (follow, step):
        assert checked(partial(loop, after_each=move), objective=objective).cause == "moving_state"
    checked(follows_once, objective=objective).assert_passed()
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
