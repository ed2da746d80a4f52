"""Recipes that public systems use, written from their descriptions, are caught and named."""

import pytest
import torch

from accum_impls import split, token_normalized, verify, with_oom_backoff
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from tests.support.hungry import SQUARES, Hungry, at_most
from tests.support.objectives import PLAIN, streamed


def mean_of(model, piece, objective):
    return objective.loss(model, piece) / objective.count(piece)


def divides_by_a_fixed_k(model, pieces, objective):
    for piece in pieces:
        (mean_of(model, piece, objective) / 4).backward()


def never_flushes(model, pieces, objective):
    divides_by_a_fixed_k(model, pieces[: len(pieces) // 4 * 4], objective)


def clears_on_every_micro_batch(model, pieces, objective):
    for piece in pieces:
        model.zero_grad()
        (mean_of(model, piece, objective) / len(pieces)).backward()


def drops_the_remainder(model, pieces, objective):
    rows = [len(piece["labels"]) for piece in pieces]
    token_normalized(model, pieces[: sum(rows) // rows[0]], objective)


@pytest.mark.parametrize(
    ("recipe", "rows", "cause", "counterpart"),
    [
        (divides_by_a_fixed_k, 6, "short_window", streamed),
        (never_flushes, 6, "gradients_lost", streamed),
        (clears_on_every_micro_batch, 8, "gradients_lost", token_normalized),
        (drops_the_remainder, 7, "gradients_lost", token_normalized),
    ],
)
def test_a_recipe_fails_where_its_counterpart_passes(recipe, rows, cause, counterpart):
    def check(strategy):
        batch = make_batch([".ttttt"] * rows)
        return verify.check(strategy, ToyLM(), batch, PLAIN, split=lambda b: split(b, 2))

    assert (check(recipe).cause, check(counterpart).verdict) == (cause, "pass")


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_smaller_micro_batches_with_the_same_k_lose_rows_and_the_backoff_does_not():
    def keeps_k(model, pieces, objective):
        batch, rows = torch.cat(pieces), len(pieces[0])
        while True:
            try:
                return token_normalized(model, split(batch, rows)[: len(pieces)], objective)
            except RuntimeError:
                model.zero_grad()
                rows //= 2

    def short_of_memory(strategy):
        def run(model, pieces, objective):
            roomy, model.allocate = model.allocate, at_most(4, "cpu")
            strategy(model, pieces, objective)
            model.allocate = roomy

        return verify.check(run, Hungry(), torch.randn(32, 3), SQUARES, split=lambda b: b.split(16))

    assert short_of_memory(keeps_k).verdict == "fail"
    assert short_of_memory(with_oom_backoff(token_normalized)).verdict == "pass"
