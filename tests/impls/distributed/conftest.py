import pytest

from accum_bench.process.rank_pool import LivingRanks


@pytest.fixture(scope="package")
def two_ranks(device):
    ranks = LivingRanks(2, device, timeout=120)
    yield ranks
    ranks.close()
