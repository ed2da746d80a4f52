"""Runs a strategy beside the oracle. The same code serves one process and each of several ranks."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accum_impls
from accum_impls import Objective
from accum_impls.verify._cases.losses import mean_cross_entropy
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from accum_impls.verify._comparison import distance
from accum_impls.verify._model.float64 import float64_copy
from accum_impls.verify._oracle import full_batch
from accum_impls.verify._policy import judge_logic, judge_rounding, tolerance_used
from accum_impls.verify._precision import UNIT_ROUNDOFF, autocast, gradient_left_by
from tests.support.objectives import objective_and_reference


@dataclass
class Outcome:
    float64_error: float
    tolerance_used: float
    verdict: str
    float64_loss: float
    loss: float
    true_loss: float


def run_case(case, strategy_name, device, token_budget=None):
    """With `token_budget`, each rank's rows are split by tokens and not as the case says."""
    device = torch.device(device)
    torch.manual_seed(case.seed)
    model = ToyLM(case.architecture).to(device)
    vocabulary = case.architecture.vocabulary
    rows = [row for piece in case.micro_batches for row in piece]
    batch = make_batch(
        rows, vocabulary, left_padded=case.left_padded, seed=case.seed, device=device
    )
    objective, reference = objective_and_reference(case.loss_form, vocabulary, device)
    mean_loss = partial(reference, batch=batch)
    twin = float64_copy(model)
    oracle = full_batch(twin, mean_loss, "fp64")
    baseline = distance(full_batch(model, mean_loss, case.precision).gradient, oracle.gradient)

    pieces = _own_micro_batches(case, batch, token_budget)
    strategy = getattr(accum_impls, strategy_name)
    float64_distance, float64_loss = _run(case, strategy, twin, pieces, objective, "fp64", oracle)
    observed, loss = _run(case, strategy, model, pieces, objective, case.precision, oracle)
    used = tolerance_used(observed, baseline, case.precision)
    verdict = judge_logic(float64_distance.relative).verdict
    verdict = judge_rounding(used, baseline.relative).verdict if verdict == "pass" else verdict
    return Outcome(float64_distance.relative, used, verdict, float64_loss, loss, oracle.loss)


def assert_matches(outcome, case):
    assert outcome.float64_error < 1e-12
    assert outcome.tolerance_used <= 1
    assert outcome.verdict == "pass"
    assert_reports_the_windows_loss(outcome, case)


def assert_reports_the_windows_loss(outcome, case):
    scale = max(1, abs(outcome.true_loss))
    assert abs(outcome.float64_loss - outcome.true_loss) < 1e-12 * scale
    assert abs(outcome.loss - outcome.true_loss) < 16 * UNIT_ROUNDOFF[case.precision] * scale


def error_of(step, model, batch, reference=mean_cross_entropy, wrap=None):
    """The relative error that `step(model)` leaves on a float64 copy of the model."""
    twin = float64_copy(model)
    oracle = full_batch(twin, partial(reference, batch=batch), "fp64")
    assert any(each.any() for each in oracle.gradient.values())
    wrapped = wrap(twin) if wrap else twin
    gradient = gradient_left_by(lambda _: step(wrapped), twin, "fp64")
    return distance(gradient, oracle.gradient).relative


def _own_micro_batches(case, batch, token_budget):
    rank = dist.get_rank() if len(case.ranks) > 1 else 0
    start = sum(len(piece) for earlier in case.ranks[:rank] for piece in earlier)
    sizes = [len(piece) for piece in case.ranks[rank]]
    own = {name: value[start : start + sum(sizes)] for name, value in batch.items()}
    if token_budget:
        return accum_impls.split_by_tokens(own, token_budget)
    columns = zip(*(value.split(sizes) for value in own.values()), strict=True)
    return [dict(zip(own, values, strict=True)) for values in columns]


def _run(case, strategy, model, pieces, objective, precision, oracle):
    device = next(model.parameters()).device
    wrapped = DistributedDataParallel(model) if len(case.ranks) > 1 else model
    losses = []

    def loss_in_autocast(model, batch):
        with autocast(precision, device):
            return objective.loss(model, batch)

    def step(scaler):
        if case.autocast_around_window:
            with autocast(precision, device):
                result = strategy(wrapped, pieces, objective, scaler=scaler)
        else:
            inside = Objective(loss_in_autocast, objective.count)
            result = strategy(wrapped, pieces, inside, scaler=scaler)
        assert not result.loss.requires_grad
        losses.append(result.loss.item())

    # The second window is judged: DDP rebuilds its buckets, and nothing may be left over.
    for _ in range(2):
        gradient = gradient_left_by(step, model, precision)
    return distance(gradient, oracle.gradient), losses[-1]
