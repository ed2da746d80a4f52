import gc
import sys

import pytest

from tests.support.trainers import FRAMEWORKS, new_accelerator_state


@pytest.fixture(params=FRAMEWORKS)
def train(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(autouse=True)
def _without_shared_state(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # the frameworks' takes most of a test
    yield
    if "accelerate" in sys.modules:
        new_accelerator_state()
