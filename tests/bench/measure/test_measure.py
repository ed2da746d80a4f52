from unittest.mock import Mock

import pytest
import torch

from accum_bench.measure.memory import bytes_of, peak_of
from accum_bench.run.job import Task
from accum_bench.run.worker import measurements

MIB = 2**20


def test_the_peak_is_the_most_held_at_once(device):
    def step():
        kept = torch.empty(3 * MIB, dtype=torch.uint8, device=device)
        for _ in range(4):
            torch.empty(5 * MIB, dtype=torch.uint8, device=device)
        return kept.numel()

    resident = torch.cuda.memory_allocated() if device == "cuda" else 7
    peak = peak_of(step, torch.device(device), resident)
    if device == "cpu":
        assert peak == (resident + 8 * MIB, None)
    else:  # the allocator may hand out a block up to 1 MiB larger than was asked for
        assert 8 * MIB <= peak.allocated - resident <= 10 * MIB
        assert peak.reserved >= peak.allocated


def test_shared_storage_counts_once():
    weight = torch.empty(100)
    assert bytes_of([weight, weight[:10], torch.empty(5)]) == 420


@pytest.mark.parametrize(("kind", "steps"), [("cpu", 1), ("cuda", 2)])
def test_a_gpu_meets_a_window_before_it_is_timed_on_it(monkeypatch, kind, steps):
    windows = []
    monkeypatch.setattr(
        measurements, "_read_a_step", lambda context, task, _: windows.append(task.window) or 1.0
    )
    context = Mock(device=torch.device(kind), gather=lambda own: [own])
    context.work.piece().tokens = 1
    measurements.time_step(context, Task(stage="timing", configuration=0, window=3))
    assert windows == [3] * steps
