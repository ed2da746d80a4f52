import pytest
import torch

from accum_bench.audit.probe import sketch
from accum_bench.audit.probe.randomness import row_noise


@pytest.mark.parametrize("shape", [(3,), (2039,), (64, 1024), (509, 509), (4096, 512)])
def test_a_sketch_is_linear_and_keeps_lengths(device, shape):
    first = torch.randn(shape, device=device)
    # Of rank one, like a single row's gradient.
    second = torch.randn(shape[0], 1, device=device) * torch.ones(shape[1:] or 1, device=device)
    folds = [
        sketch.fold(each, 5, 2039)[:-1]
        for each in (first, second.view(shape), first + second.view(shape))
    ]
    assert (folds[0] + folds[1] - folds[2]).norm() < 1e-5 * folds[2].norm()
    assert folds[0].norm().item() == pytest.approx(first.norm().item(), rel=0.06)
    assert folds[1].norm().item() == pytest.approx(second.norm().item(), rel=0.06)


@pytest.mark.parametrize("tensors", [291, 3219, 20_000])  # a Llama of 7B, and models with experts
def test_two_gradients_sketches_leave_a_record_under_10_mb(tensors):
    assert 2 * 4 * tensors * sketch.buckets_for(tensors) < 7e6


def test_noise_is_uniform_and_does_not_depend_on_padding_or_neighbours(device):
    rows = torch.arange(200, device=device)
    wide = row_noise.uniform(row_noise._hashed(7, rows, (5, 100)))
    narrow = row_noise.uniform(row_noise._hashed(7, rows[50:54], (3, 60)))
    assert torch.equal(narrow, wide[50:54, :3, :60])
    assert wide.histc(10, 0, 1).tolist() == pytest.approx([10_000] * 10, rel=0.04)
    neighbours = torch.stack(
        [wide[1:, 1:, 1:], wide[:-1, 1:, 1:], wide[1:, :-1, 1:], wide[1:, 1:, :-1]]
    )
    assert neighbours.flatten(1).corrcoef().triu(1).abs().max() < 0.02
