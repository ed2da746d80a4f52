import torch

from accum_bench.measure.memory import bytes_of, peak_of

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
