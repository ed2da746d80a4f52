"""The cause, the weights and the figures of a failure."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from accum_impls import Objective, causal_lm, naive, split, token_normalized
from accum_impls.verify._cases.losses import inputs_of, summed
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from accum_impls.verify._comparison import compare
from accum_impls.verify._sketch import BUCKETS, sketch
from studies.calibration import loops, specimens
from tests.support.classifier import (
    checked,
    classifier,
    count_rows,
    examples,
    mean_loss,
    summed_loss,
)
from tests.support.toy import RAGGED

CLASS_WEIGHTS = torch.tensor([0.1, 1, 3, 0.5])


def test_each_weight_stands_beside_the_one_that_is_due():
    verdict = checked(naive)
    assert [each.count for each in verdict.weights] == [5, 5, 2]
    assert [each.got for each in verdict.weights] == pytest.approx([1 / 3] * 3)
    assert [each.due for each in verdict.weights] == pytest.approx([5 / 12, 5 / 12, 2 / 12])
    with pytest.raises(AssertionError, match=r"(?s)mean_of_means.*Fix: .*0\.333333 +0\.166667"):
        verdict.assert_passed()


def test_weights_without_a_name_are_still_measured():
    verdict = checked(lambda m, p, o: loops.accumulate(m, p, o, lambda b: b[0][0, 0].item()))
    firsts = examples()[0][[0, 5, 10], 0].tolist()
    assert verdict.cause == "unexplained"
    assert [each.got / each.count for each in verdict.weights] == pytest.approx(firsts)


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        (lambda k: k, "not_divided"),
        (lambda k: 1 / k, "divided_twice"),
        (lambda k: k / 8, "short_window"),
        (lambda k: 0.5, "wrong_scale"),
        (lambda k: 3 / 8, "wrong_scale"),
        (lambda k: -1, "wrong_scale"),
        (lambda k: 65536, "wrong_scale"),
    ],
)
def test_uniform_factors_are_told_apart_on_equal_micro_batches(factor, cause):
    verdict = checked(lambda m, p, o: loops.times(factor(len(p)), m, p, o), rows=4)
    assert (verdict.cause, verdict.scale) == (cause, pytest.approx(factor(3)))
    assert verdict.error == pytest.approx(abs(factor(3) - 1))


def test_scale_and_direction_are_apart():
    comparison = compare({"w": torch.tensor([2.0, 2.0])}, {"w": torch.tensor([1.0, 0.0])})
    assert (comparison.scale, comparison.angle) == (2, pytest.approx(45))
    assert comparison.error == pytest.approx(math.sqrt(5))


def test_a_small_parameter_that_is_far_off_is_found_and_listed_first():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.gate = classifier(), nn.Linear(6, 4)

        def forward(self, x):
            return self.body(x) + 1e-7 * self.gate(x)

    def triples_the_gate(model, pieces, objective):
        token_normalized(model, pieces, objective)
        model.gate.weight.grad *= 3

    verdict = checked(triples_the_gate, Gated())
    assert (verdict.verdict, verdict.error < 1e-6) == ("fail", True)
    assert next(iter(verdict.worst_parameters.items())) == ("gate.weight", pytest.approx(2))


def test_only_a_reference_catches_a_wrong_count():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS, reduction="sum")

    def reference(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS)

    assert checked(objective=Objective(loss, count_rows))
    verdict = checked(objective=Objective(loss, count_rows), reference=reference)
    assert verdict.cause == "miscounted_denominator"
    assert verdict.scale == pytest.approx(CLASS_WEIGHTS[examples()[1]].sum().item() / 12)
    right = Objective(loss, lambda batch: CLASS_WEIGHTS[batch[1]].sum())
    assert checked(objective=right, reference=reference)
    assert checked(naive, objective=right, reference=reference, rows=4).cause == "mean_of_means"
    assert "different losses" in checked(reference=reference).explanation


def test_counting_before_the_shift_on_rows_of_one_length():
    given = {"model": ToyLM(), "batch": make_batch(["t" * 10] * 8), "rows": 2}
    verdict = checked(specimens.counts_before_the_shift, objective=causal_lm(), **given)
    assert (verdict.cause, verdict.scale) == ("miscounted_denominator", pytest.approx(0.9))


def test_a_split_that_drops_the_remainder():
    verdict = checked(split=lambda batch: split(batch, 5)[:2])
    assert (verdict.cause, "split drops rows" in verdict.explanation) == ("gradients_lost", True)


def test_lost_gradients_among_more_micro_batches_than_parameters():
    verdict = checked(specimens.clears_inside_the_window, nn.Linear(6, 4), examples(64), rows=1)
    assert verdict.cause == "gradients_lost"


def test_one_term_of_two():
    def loss(model, batch):
        return {"classes": summed_loss(model, batch), "size": model(batch[0]).square().sum()}

    def sums_one_terms_means(model, pieces, objective):
        for piece in pieces:
            sums = objective.loss(model, piece)
            (sums["classes"] / 12 + sums["size"] / objective.count(piece)["size"]).backward()

    objective = Objective(loss, lambda b: {"classes": len(b[1]), "size": 4 * len(b[1])})
    assert checked(objective=objective)
    verdict = checked(sums_one_terms_means, objective=objective)
    assert (verdict.cause, "'size' alone" in verdict.explanation) == ("not_divided", True)


@pytest.mark.parametrize("strategy", [token_normalized, naive])
def test_batch_norm_is_named_under_any_weighting(strategy):
    verdict = checked(strategy, classifier(nn.LayerNorm(16), nn.BatchNorm1d(16)))
    assert (verdict.cause, verdict.layer) == ("batch_coupled", "2")


@pytest.mark.filterwarnings("ignore:causal_lm")
def test_a_routers_balance_loss_is_traced_to_the_router():
    config = transformers.MixtralConfig(
        vocab_size=13,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
    )
    batch = make_batch(RAGGED)
    del batch["noise"]
    model, objective = (
        transformers.MixtralForCausalLM(config),
        causal_lm(per_micro_batch_statistics=True),
    )
    verdict = checked(token_normalized, model, batch, objective, 2)
    assert (verdict.cause, verdict.layer) == ("batch_coupled", "model.layers.0.mlp.gate")
    assert max(verdict.worst_parameters.values()) > 10 * verdict.error


def test_a_gradient_that_is_not_finite_still_makes_valid_json():
    objective = Objective(
        lambda m, b: summed(m, b) + m(**inputs_of(b))["logits"].sum(), causal_lm().count
    )
    verdict = checked(specimens.divides_by_zero, ToyLM(), make_batch(RAGGED), objective, rows=1)
    assert (verdict.cause, "micro-batch 4 has no targets" in str(verdict)) == ("non_finite", True)
    assert json.loads(json.dumps(verdict.as_json(), allow_nan=False))["error"] is None


def test_a_sketch_is_linear_and_keeps_lengths():
    shapes = {"wide": (1024, 1024), "small": (7,), "exact": (BUCKETS,)}
    first, second = ({n: torch.randn(s).double() + 1 for n, s in shapes.items()} for _ in range(2))
    mixed = {name: 2 * first[name] - second[name] for name in shapes}
    torch.testing.assert_close(sketch(mixed), 2 * sketch(first) - sketch(second))
    centred = {name: each - 1 for name, each in first.items()}
    length = math.hypot(*(each.norm() for each in centred.values()))
    assert sketch(centred).norm() == pytest.approx(length, rel=0.03)


@pytest.mark.parametrize("reference", [None, mean_loss])
def test_a_mean_times_another_count_is_a_miscount(reference):
    x, y = examples()
    y[[0, 1, 2, 6]] = -100
    objective = Objective(lambda model, b: mean_loss(model, b) * len(b[1]), count_rows)
    verdict = checked(batch=(x, y), objective=objective, reference=reference)
    assert verdict.cause == "miscounted_denominator"
    assert [each.due for each in verdict.weights] == pytest.approx([2 / 8, 4 / 8, 2 / 8])


def test_a_root_of_a_mean_is_coupled_though_its_gradients_are_parallel():
    objective = Objective(lambda model, b: mean_loss(model, b).sqrt() * len(b[1]), count_rows)
    assert checked(objective=objective).cause == "batch_coupled"


def test_a_penalty_in_every_sum_and_the_fix_that_is_given():
    def penalty(model):
        return model[0].weight.square().sum()

    verdict = checked(objective=Objective(lambda m, b: summed_loss(m, b) + penalty(m), count_rows))
    assert (verdict.cause, "term of its own" in verdict.fix) == ("not_divided", True)
    assert checked(
        objective=Objective(
            lambda m, b: {"rows": summed_loss(m, b), "penalty": penalty(m)},
            lambda b: {"rows": len(b[1]), "penalty": 1},
        )
    )


def sizes(model, batch):
    return model(batch[0]).square().sum(1)


def two_terms(second):
    return Objective(
        lambda m, b: {"classes": summed_loss(m, b), "other": second(m, b)},
        lambda b: dict.fromkeys(["classes", "other"], len(b[1])),
    )


def test_two_terms_that_are_wrong_in_different_ways():
    def wrong_twice(model, pieces, objective):
        for piece in pieces:
            sums = objective.loss(model, piece)
            ((sums["classes"] / len(pieces) + sums["other"]) / len(piece[1])).backward()

    verdict = checked(wrong_twice, objective=two_terms(lambda m, b: sizes(m, b).sum()))
    assert verdict.cause == "not_divided"
    assert "'other': The micro-batches' means were summed" in verdict.explanation
    assert "'classes': Each micro-batch was divided by its own count" in verdict.explanation


def test_a_term_in_which_rows_meet_is_named_and_does_not_hide_its_wrong_weight():
    def never_divides_it(model, pieces, objective):
        for piece in pieces:
            sums = objective.loss(model, piece)
            (sums["classes"] / 12 + sums["other"] / len(piece[1])).backward()

    objective = two_terms(lambda m, b: m(b[0]).softmax(1).mean(0).square().sum() * len(b[1]))
    verdict = checked(objective=objective)
    assert (verdict.cause, "in 'other', so" in verdict.explanation) == ("batch_coupled", True)
    verdict = checked(never_divides_it, objective=objective)
    assert (verdict.cause, "(batch_coupled)" in verdict.explanation) == ("not_divided", True)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (lambda m, b: 0.1 * sizes(m, b).mean(), "not_divided"),
        (lambda m, b: F.mse_loss(m(b[0]), b[0][:, :4]), "not_divided"),
        (lambda m, b: sizes(m, b).sum() / b[0].abs().max(), "miscounted_denominator"),
    ],
)
def test_a_part_of_a_lumped_loss_and_the_fix_that_is_given(part, cause):
    verdict = checked(objective=Objective(lambda m, b: summed_loss(m, b) + part(m, b), count_rows))
    assert (verdict.cause, "part 2" in verdict.explanation) == (cause, True)
    assert ("part 1" in verdict.explanation, "term of its own" in verdict.fix) == (False, True)
    assert checked(objective=two_terms(lambda m, b: sizes(m, b).sum()))


@pytest.mark.parametrize(
    "weight",
    [
        lambda piece, pieces: 1 / sum(len(y) for _, y in pieces),
        lambda piece, pieces: 1 / sum(x.abs().sum() for x, _ in pieces),
        lambda piece, pieces: 1 / piece[0].abs().sum() / len(pieces),
    ],
    ids=["the rows", "a sum of weights", "each its own"],
)
def test_any_denominator_that_follows_the_data_is_a_miscount(weight):
    def strategy(model, pieces, objective):
        loops.accumulate(model, pieces, objective, lambda piece: weight(piece, pieces))

    objective = Objective(summed_loss, lambda batch: (batch[1] + 1).sum())
    assert checked(strategy, objective=objective).cause == "miscounted_denominator"


def test_a_factor_that_follows_k_alone_is_not():
    assert checked(lambda m, p, o: loops.times(len(p) ** 0.5, m, p, o)).cause == "wrong_scale"
