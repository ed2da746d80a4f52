import pytest

from tests.support.ranks import LivingRanks


@pytest.fixture(scope="package")
def two_ranks(device):
    ranks = LivingRanks(2, device)
    yield ranks
    ranks.close()
