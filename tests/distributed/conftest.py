import pytest

from accum_bench.living_ranks import LivingRanks


@pytest.fixture(scope="package")
def two_ranks(device):
    ranks = LivingRanks(2, device, timeout=120)
    yield ranks
    ranks.close()
