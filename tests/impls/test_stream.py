import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accum_impls import Objective, Stream, split, token_normalized, verify, windows
from accum_impls.verify.generated.losses import count_targets, mean_cross_entropy, summed
from accum_impls.verify.generated.toy import ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import PLAIN, streamed
from tests.support.toy import RAGGED


@given(rows=st.integers(0, 30), k=st.integers(1, 9))
def test_windows_hold_every_batch_once_and_only_the_last_is_short(rows, k):
    found = list(windows(iter(range(rows)), k))
    assert [each for window in found for each in window] == list(range(rows))
    assert [len(window) for window in found] == [k] * (rows // k) + [rows % k] * bool(rows % k)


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
