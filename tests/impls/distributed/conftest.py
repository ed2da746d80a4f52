import pytest

from accum_bench.process.rank_pool import RankPool


@pytest.fixture(scope="package")
def two_ranks(device):
    ranks = RankPool(2, device, timeout=120)
    yield ranks
    ranks.close()
