"""What `watch` promises of itself, and what it finds in the loop around the loss."""

import copy
import logging
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accum_impls
from accum_impls import verify
from tests.impls.verify.watch.loops import (
    WIDTH,
    K,
    Model,
    count,
    entropy,
    mean_of_means,
    outcome,
    right,
    train,
    verdict_on,
    windows,
)

OBJECTIVE = accum_impls.Objective(
    lambda model, batch: entropy(model(batch[0]), batch[1]), lambda batch: count([batch])
)


def with_a_scaler(model, device, *, unscales=True):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(
        device, init_scale=2.0**22, backoff_factor=2.0**-8
    )  # it overflows
    for window in windows(3, device=device):
        for ids, labels in window:
            with torch.autocast(device, torch.float16):
                loss = right(model, ids, labels, window)
            scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def with_a_closure(model, device):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    for window in windows(device=device):

        def closure(window=window):
            optimizer.zero_grad()
            losses = [right(model, *batch, window) for batch in window]
            for each in losses:
                each.backward()
            return sum(losses).detach()

        optimizer.step(closure)


def by(strategy, objective=OBJECTIVE, k=K, dtype=None):
    def run(model, device):
        optimizer = torch.optim.AdamW(model.to(dtype).parameters(), 0.01)
        for window in windows(k=k, device=device):
            strategy(model, window, objective)
            optimizer.step()
            optimizer.zero_grad()

    return run


def streamed(model, window, objective):
    stream = accum_impls.Stream(model, objective)
    for batch in window:
        stream.add(batch)
    stream.finish()


CONTRASTIVE = accum_impls.WholeBatchObjective(
    lambda model, batch: model(batch[0]).mean(1),
    lambda rows: F.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device)),
)
RUNS = {
    "plain": lambda model, device: train(model, data=windows(4, device=device)),
    "scaler": with_a_scaler,
    "closure": with_a_closure,
    "token_normalized": by(accum_impls.token_normalized),
    "fused": by(accum_impls.fused),
    "stream": by(streamed),
    "fp32 sums": by(accum_impls.token_normalized, k=16, dtype=torch.bfloat16),
    "grad_cached": by(accum_impls.grad_cached, CONTRASTIVE),
}


@pytest.mark.parametrize("name", RUNS)
def test_right_runs_pass_and_end_with_the_same_bits(name, device):
    start, ends = Model().to(device), []
    for watch in (nullcontext(), verify.watch()):
        torch.manual_seed(1)
        random.seed(1)
        with watch as watched:
            RUNS[name](model := copy.deepcopy(start), device)
        ends.append(
            [*model.parameters(), torch.rand(4, device=device), torch.tensor(random.random())]
        )
    watched.verdict.assert_passed()
    assert all(map(torch.equal, *ends))
    assert not torch.equal(ends[0][0].float(), start.embedding.weight)


@pytest.mark.parametrize("strategy", [accum_impls.naive, accum_impls.loss_scaled])
def test_our_wrong_strategies_fail(strategy):
    with verify.watch() as watched:
        by(strategy)(Model(), "cpu")
    assert outcome(watched.verdict) == "mean_of_means"


def test_the_estimated_error_is_the_real_one():
    model, data, gradients = Model(nn.Identity()), windows(1), []
    for loss in (right, mean_of_means):
        total = sum(loss(model, *batch, data[0]) for batch in data[0])
        gradients.append(
            torch.cat([e.flatten() for e in torch.autograd.grad(total, [*model.parameters()])])
        )
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    assert verdict_on(mean_of_means, model, data=data).error == pytest.approx(
        float(error), rel=1e-4
    )


def test_it_leaves_nothing_behind_also_after_an_exception():
    def parts():
        owners = (
            torch.autograd,
            nn.Module,
            torch.autograd.Function,
            nn.utils,
            torch.amp.GradScaler,
        )
        return [dict(vars(each)) for each in owners]

    before = parts()
    with pytest.raises(ZeroDivisionError), verify.watch() as watched:
        train(Model(), before_the_step=lambda model: 1 / 0)
    assert parts() == before
    assert outcome(watched.verdict) == "inconclusive"
    verdict_on().assert_passed()


def test_steps_limits_the_check_and_not_the_training():
    data, made = windows(4), []

    def goes_wrong(model, ids, labels, window):
        return (mean_of_means if window is data[2] else right)(model, ids, labels, window)

    with verify.watch(steps=2) as watched:
        train(Model(), goes_wrong, data, made.append)
    assert (len(made), watched.verdict.explanation[:10]) == (4, "In 2 steps")
    assert verdict_on(goes_wrong, data=data).explanation.startswith("At step 3: ")


def test_later_steps_of_a_deep_model_are_judged_by_a_few_of_its_parameters():
    def clears_late(model, ids, labels, window):
        if window is data[4]:
            model.zero_grad()
        return right(model, ids, labels, window)

    data, layers = windows(5), [nn.LayerNorm(WIDTH) for _ in range(40)]
    verdict = verdict_on(clears_late, Model(nn.Sequential(*layers)), data=data)
    assert (verdict.cause, verdict.explanation[:10]) == ("gradients_lost", "At step 5:")


def test_a_layer_that_is_unfrozen_inside_a_window_fails():
    def unfreezes(model, ids, labels, window):
        model.head.requires_grad_(ids is not window[0][0])
        return right(model, ids, labels, window)

    assert outcome(verdict_on(unfreezes)) == "moving_state"


def test_windows_of_any_length_pass_where_the_rows_are_split_by_tokens():
    data = [windows(1, k, 4 // k, seed)[0] for seed, k in enumerate((1, 2, 2, 1, 1, 2))]
    verdict_on(data=data).assert_passed()


def test_a_buffer_that_is_filled_anew_is_no_moving_state():
    model, noise = Model(), torch.zeros(4, 6, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    with verify.watch() as watched:
        for window in windows(3):
            for ids, labels in window:
                (entropy(model(ids) * noise.normal_(), labels) / count(window)).backward()
            optimizer.step()
            optimizer.zero_grad()
    watched.verdict.assert_passed()


def test_a_step_that_only_sets_up_an_optimizer_is_not_counted():
    with verify.watch(steps=1) as watched:
        torch.optim.Adam(Model().parameters()).step()
        train(Model())
    watched.verdict.assert_passed()


def test_the_first_wrong_step_is_reported_at_once_and_once(caplog):
    seen = []
    with caplog.at_level(logging.WARNING), verify.watch() as watched:
        look = lambda _: seen.append((outcome(watched.verdict), len(caplog.records)))  # noqa: E731
        train(Model(), mean_of_means, windows(3), look)
    assert seen == [("inconclusive", 0), ("mean_of_means", 1), ("mean_of_means", 1)]
    with pytest.raises(AssertionError, match="mean_of_means"):
        watched.verdict.assert_passed()


@pytest.mark.parametrize("steps", [0, -1, 1.5, True, "3"])
def test_bad_steps_are_refused(steps):
    with pytest.raises(ValueError, match="positive integer"):
        verify.watch(steps)


def test_two_at_once_are_refused():
    with verify.watch() as first, pytest.raises(ValueError, match="Another"), verify.watch():
        pass
    with pytest.raises(ValueError, match="has been used"), first:
        pass


def on_each(change):
    return lambda model: [change(each.grad) for each in model.parameters()]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (on_each(lambda gradient: gradient.data.clamp_(-0.02, 0.02)), "pass"),
        (lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-4), "pass"),
        (on_each(lambda gradient: gradient.div_(K)), "divided_twice"),
        (on_each(lambda gradient: gradient.add_(torch.randn_like(gradient))), "inconclusive"),
        (nn.Module.zero_grad, "gradients_lost"),
    ],
)
def test_what_is_done_to_the_gradient_before_the_step(change, expected):
    assert outcome(verdict_on(before_the_step=change)) == expected


def test_a_hook_that_clamps_each_micro_batch_fails_and_one_that_divides_counts():
    for hook, factor, expected in (
        (lambda g: g.clamp(-0.01, 0.01), 1, "fail"),
        (lambda g: g / 7, 7, "pass"),
    ):
        model = Model()
        for each in model.parameters():
            each.register_hook(hook)
        assert verdict_on(lambda *given, n=factor: n * right(*given), model).verdict == expected


def test_a_hook_on_the_loss_and_a_late_factor_together_can_be_right():
    def loss(model, ids, labels, window):
        mean, counts[:] = entropy(model(ids), labels, "mean"), [count(window)]
        mean.register_hook(lambda gradient: gradient * (labels != -100).sum())
        return mean / K

    counts = []
    late = on_each(lambda gradient: gradient.mul_(K / counts[0]))
    verdict_on(loss, before_the_step=late).assert_passed()


def test_clipping_a_scaled_gradient_fails():
    with verify.watch() as watched:
        with_a_scaler(Model(), "cpu", unscales=False)
    assert (watched.verdict.cause, "unscale_" in watched.verdict.fix) == ("wrong_scale", True)


def test_what_shows_nothing_does_not_pass():
    assert "nothing is accumulated" in verdict_on(data=windows(k=1)).explanation
    assert "zero" in verdict_on(lambda *given: 0 * right(*given)).explanation
    model = Model()
    with verify.watch() as watched:
        total = sum(right(model, *batch, window) for window in windows(1) for batch in window)
        for each, gradient in zip(
            model.parameters(), torch.autograd.grad(total, [*model.parameters()]), strict=True
        ):
            each.grad = gradient
        torch.optim.SGD(model.parameters()).step()
    assert "no backward() call" in watched.verdict.explanation


def test_saved_tensors_that_come_back_only_once_are_left_alone():
    def loss(*given):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: [each], lambda held: held.pop()):
            return right(*given)

    assert "offloaded" in verdict_on(loss).explanation


def test_a_compiled_model_trains_on_and_is_read_up_to_its_loss():
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    with verify.watch() as watched:
        train(torch.compile(Model(layers), backend="aot_eager", fullgraph=True))
    watched.verdict.assert_passed()
    assert any("Compiled" in each for each in watched.not_exercised)
