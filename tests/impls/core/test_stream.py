import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from accum_impls import (
    Objective,
    Stream,
    split,
    token_normalized,
    verify,
    windows,
    with_oom_backoff,
)
from accum_impls.verify._cases.losses import count_targets, mean_cross_entropy, summed
from accum_impls.verify._cases.toy_model import ToyLM, make_batch
from tests.support.hungry import SQUARES, Hungry, at_most, mean_square
from tests.support.judging import error_of
from tests.support.objectives import PLAIN, streamed
from tests.support.toy import RAGGED


@given(rows=st.integers(0, 30), k=st.integers(1, 9))
def test_windows_hold_every_batch_once_and_only_the_last_is_short(rows, k):
    found = list(windows(iter(range(rows)), k))
    assert [each for window in found for each in window] == list(range(rows))
    assert [len(window) for window in found] == [k] * (rows // k) + ([rows % k] if rows % k else [])


def test_windows_read_no_further_than_they_must_and_refuse_a_bad_k():
    batches = iter(range(9))
    assert (next(windows(batches, 4)), next(batches)) == ([0, 1, 2, 3], 4)
    with pytest.raises(ValueError, match="k must be"):
        windows(batches, 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_stream_passes_the_verifier(device, precision):
    verify.properties.check_strategy(
        streamed, device=device, precision=precision, examples=15, several_terms=True
    )


@pytest.mark.parametrize("rows", [RAGGED, ["...", "..", *RAGGED]], ids=["ragged", "empty at first"])
@pytest.mark.parametrize("terms", [1, 2])
def test_one_stream_serves_many_windows_and_a_loader_that_reuses_its_buffer(rows, terms):
    batch, losses = make_batch(rows), []
    objective = Objective(
        lambda m, b: {str(term): summed(m, b) / terms for term in range(terms)},
        lambda b: {str(term): count_targets(b) for term in range(terms)},
    )

    def two_windows(model):
        stream, buffer = Stream(model, objective), {n: v[:1].clone() for n, v in batch.items()}
        for window in (split(batch, 1)[:3], split(batch, 1)):
            model.zero_grad()
            for piece in window:
                stream.add({name: buffer[name].copy_(piece[name]) for name in piece})
            losses[:] = stream.finish().loss.item(), mean_cross_entropy(model, batch).item()

    assert error_of(two_windows, ToyLM(), batch) < 1e-12
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)


def test_add_runs_the_micro_batch_at_once():
    model = ToyLM()
    Stream(model, PLAIN).add(make_batch(RAGGED))
    assert model.lm_head.weight.grad.any()


def test_a_window_without_targets_gives_zeros_and_one_without_batches_an_error():
    model, pieces = ToyLM(), split(make_batch(["...", ".."]), 1)
    assert streamed(model, pieces, PLAIN).loss == token_normalized(model, pieces, PLAIN).loss == 0
    assert not torch.cat([each.grad.flatten() for each in model.parameters()]).any()
    with pytest.raises(ValueError, match="at least one micro-batch"):
        Stream(model, PLAIN).finish()


def test_with_a_scaler_a_small_first_count_does_not_overflow(device):
    model, gradients = ToyLM().to(device), []
    pieces = [make_batch(rows, device=device) for rows in ([".."], [".t"], RAGGED * 20)]
    for strategy in (token_normalized, streamed):
        model.zero_grad()
        with torch.autocast(device, torch.float16):
            strategy(model, pieces, PLAIN, scaler=torch.amp.GradScaler(device, init_scale=1024))
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    assert (gradients[1] - gradients[0]).norm() < 0.005 * gradients[0].norm()


@pytest.mark.parametrize("scale", [None, 8.0])
@pytest.mark.parametrize("failing", [0, 2])
def test_a_micro_batch_whose_forward_raises_is_left_out(failing, scale):
    batch, model = torch.randn(8, 3).double(), Hungry("forward")
    scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)

    def step(model):
        model.allocate, stream = at_most(2, "cpu"), Stream(model, SQUARES, scaler=scaler)
        for number, piece in enumerate(split(batch, 2)):
            if number == failing:
                with pytest.raises(RuntimeError):
                    stream.add(batch)
            stream.add(piece)
        loss = stream.finish().loss
        model.allocate = at_most(8, "cpu")
        assert loss.item() == pytest.approx(mean_square(model, batch).item())

    reference = lambda model, batch: (scale or 1) * mean_square(model, batch)  # noqa: E731
    assert error_of(step, model, batch, reference) < 1e-12


def test_a_window_whose_backward_raised_cannot_go_on():
    model = Hungry("backward")
    model.allocate, stream = at_most(2, "cpu"), Stream(model, SQUARES)
    with pytest.raises(RuntimeError):
        stream.add(torch.ones(4, 3))
    for go_on in (lambda: stream.add(torch.ones(2, 3)), stream.finish):
        with pytest.raises(ValueError, match=r"raised during backward.*new Stream"):
            go_on()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_nor_one_whose_gradients_were_cleared(set_to_none):
    model = Hungry()
    stream = Stream(model, SQUARES)
    stream.add(torch.ones(2, 3))
    model.zero_grad(set_to_none)
    with pytest.raises(ValueError, match="cleared inside the window"):
        stream.add(torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore:Out of memory")
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("strategy", [streamed, with_oom_backoff], ids=["stream", "backoff"])
def test_a_parameter_that_lives_in_the_loss_gets_the_full_batchs(strategy, is_checkpointed):
    model, head, batch = Hungry("forward"), torch.nn.Linear(3, 1), torch.randn(9, 3)

    def loss(model, rows):
        hidden = rows * model(rows).sum(-1, keepdim=True)
        scores = checkpoint(head, hidden, use_reentrant=True) if is_checkpointed else head(hidden)
        return scores.square().sum()

    (loss(model, batch) / 9).backward()
    right = head.weight.grad
    head.zero_grad()
    if strategy is with_oom_backoff:
        strategy, model.allocate = with_oom_backoff(token_normalized), at_most(3, "cpu")
    strategy(model, [batch[:2], batch[2:]], Objective(loss, len))
    torch.testing.assert_close(head.weight.grad, right)


def test_an_earlier_gradient_is_added_to_and_not_rescaled():
    model, pieces = Hungry(), split(torch.randn(5, 3), 2)
    streamed(model, pieces, SQUARES)
    once = model.last.weight.grad.clone()
    streamed(model, pieces, SQUARES)
    torch.testing.assert_close(model.last.weight.grad, 2 * once)


def test_a_kept_micro_batch_stays_connected_to_its_parameter():
    model, table = Hungry(), torch.nn.Parameter(torch.randn(4, 3))
    objective = Objective(
        lambda m, b: dict.fromkeys("ab", SQUARES.loss(m, b)), lambda b: dict.fromkeys("ab", len(b))
    )
    (right,) = torch.autograd.grad(2 * mean_square(model, table), table)
    streamed(model, split(table, 2), objective)
    torch.testing.assert_close(table.grad, right)
