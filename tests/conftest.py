import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    # The fixtures that property tests take (a device, living ranks) hold no state.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), max_examples=1000, derandomize=False
)
settings.load_profile("seeded")

os.environ["HF_HUB_OFFLINE"] = "1"  # every model in the tests is built from a config
pytest.register_assert_rewrite("tests.support")

NO_GPU = f"torch {torch.__version__} finds no CUDA GPU"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once without a GPU")


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu") and not torch.cuda.is_available():
        pytest.exit(f"the GPU tests cannot run: {NO_GPU}", returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
