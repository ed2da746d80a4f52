"""What every strategy promises besides its gradient."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import accum_impls
from accum_bench.measure.memory import peak_of
from accum_impls import Objective, causal_lm, fused, split, split_by_tokens, token_normalized
from accum_impls.verify._cases.losses import count_targets, summed
from accum_impls.verify._cases.toy_model import Architecture, ToyLM, make_batch
from tests.support.judging import error_of
from tests.support.objectives import PLAIN
from tests.support.toy import RAGGED

NAMES = ["naive", "no_sync", "loss_scaled", "token_normalized", "fused"]
each_strategy = pytest.mark.parametrize(
    "strategy", [getattr(accum_impls, name) for name in NAMES], ids=NAMES
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("naive", (2 + 10) / 2),
        ("no_sync", (2 + 10) / 2),
        ("loss_scaled", 2 * 2 / 3 + 10 * 1 / 3),
        ("token_normalized", (1 + 2 + 3 + 10) / 4),
        ("fused", (1 + 2 + 3 + 10) / 4),
    ],
)
def test_weights_worked_out_by_hand(name, expected):
    """The gradient of w · x is x. Three values in two rows, mean 2, then one row holding 10."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    batch = torch.tensor([[1.0, 2.0], [3.0, 0.0], [10.0, 0.0]])
    objective = Objective(lambda m, x: m(x[..., None]).sum(), lambda x: (x != 0).sum())
    result = getattr(accum_impls, name)(model, split(batch, 2), objective)
    assert model.weight.grad.item() == pytest.approx(expected)
    assert result.loss.item() == 4
    assert result.loss.dtype == torch.float32


@each_strategy
@pytest.mark.parametrize("objective", [PLAIN, causal_lm(), causal_lm(chunked_head=True)])
def test_window_without_targets_gives_zeros(strategy, objective, device):
    model = ToyLM().to(device)
    result = strategy(model, split(make_batch(["...", ".", ".."], device=device), 2), objective)
    assert result.loss == 0
    assert all(torch.count_nonzero(each.grad) == 0 for each in model.parameters())


def test_a_constant_zero_may_answer_a_micro_batch_without_targets():
    batch = make_batch(RAGGED)
    objective = Objective(lambda m, b: summed(m, b) if count_targets(b) else 0.0, count_targets)
    assert (
        error_of(lambda m: token_normalized(m, split(batch, 1), objective), ToyLM(), batch) < 1e-12
    )


@each_strategy
def test_gradients_stay_scaled_and_the_loss_does_not(strategy, device):
    model, pieces = ToyLM().to(device), split(make_batch(RAGGED, device=device), 3)
    plain = strategy(model, pieces, PLAIN).loss, model.lm_head.weight.grad
    model.zero_grad()
    scaler = torch.amp.GradScaler(device, init_scale=512)
    assert strategy(model, pieces, PLAIN, scaler=scaler).loss == plain[0]
    torch.testing.assert_close(model.lm_head.weight.grad, 512 * plain[1])


@each_strategy
def test_takes_a_generator_and_gradients_cleared_to_zero(strategy):
    batch = make_batch(["..ttt", ".ttt", "...ttt", ".t.tt"])

    def step(model):
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            strategy(model, iter(split(batch, 2)), PLAIN)

    assert error_of(step, ToyLM(), batch) < 1e-12


class _Waits(TorchDispatchMode):
    """Notes each operation that makes the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu", "tensor", "as_tensor"):
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


def _waits_in(step):
    with _Waits() as waits, _Reads(waits.seen):
        step()
    return waits.seen


@each_strategy
@pytest.mark.parametrize("objective", [PLAIN, causal_lm(), Objective(summed, lambda batch: 3)])
def test_never_waits_for_the_device(strategy, objective, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that it takes the path of a GPU
    model, pieces = ToyLM(), split(make_batch(RAGGED), 2)
    scaler = torch.amp.GradScaler("cpu")
    assert _waits_in(lambda: strategy(model, pieces, objective, scaler=scaler)) == []


def test_the_detector_sees_a_wait():
    objective = Objective(summed, lambda batch: count_targets(batch).item())
    assert _waits_in(lambda: token_normalized(ToyLM(), [make_batch(RAGGED)], objective))


@each_strategy
def test_makes_no_tensor_off_the_models_device(strategy):
    model = ToyLM().to("meta")
    result = strategy(model, split(make_batch(RAGGED, device="meta"), 2), PLAIN)
    assert result.loss.is_meta
    assert all(each.grad.is_meta for each in model.parameters())


@pytest.mark.gpu
@each_strategy
@pytest.mark.parametrize("chunked_head", [False, True])
def test_cuda_itself_sees_no_wait(strategy, chunked_head):
    model, objective = ToyLM().cuda(), causal_lm(chunked_head)
    pieces = split_by_tokens(make_batch(RAGGED), 20)
    strategy(model, pieces, objective)  # the first call examines the model
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = strategy(model, pieces, objective)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.loss > 0


@each_strategy
@pytest.mark.parametrize("chunked_head", [False, True])
def test_memory_does_not_grow_with_k(strategy, chunked_head, device):
    model = ToyLM(Architecture(vocabulary=500, width=32)).to(device)
    piece = make_batch(["." + "t" * 30] * 2, device=device)

    def peak(k):
        model.zero_grad()
        step = lambda: strategy(model, [piece] * k, causal_lm(chunked_head))  # noqa: E731
        return peak_of(step, torch.device(device), resident=0).allocated

    peak(2)
    assert peak(24) <= 1.01 * peak(3)


@pytest.mark.parametrize(
    ("micro_batches", "objective", "message"),
    [
        ([], PLAIN, "at least one micro-batch"),
        (make_batch(RAGGED), PLAIN, "got one batch"),
        (None, Objective(lambda m, b: summed(m, b).repeat(2), count_targets), "one number"),
        (None, Objective(lambda m, b: summed(m, b).detach(), count_targets), "no gradient"),
        (None, Objective(lambda m, b: None, count_targets), "returned None"),
        (None, Objective(lambda m, b: {"a": summed(m, b)}, count_targets), r"terms \['a'\]"),
    ],
)
def test_misuse_is_named(micro_batches, objective, message):
    micro_batches = [make_batch(RAGGED)] if micro_batches is None else micro_batches
    with pytest.raises((TypeError, ValueError), match=message):
        fused(ToyLM(), micro_batches, objective)
