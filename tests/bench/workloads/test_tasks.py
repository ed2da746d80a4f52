"""The built-in workloads with other losses: PPO, ILQL, class weights and a contrastive loss."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accum_bench.catalogue import TASKS
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.runtime.base import placed
from accum_bench.workloads.tasks import BUILT_IN
from accum_impls import fused, grad_cached, naive, split, token_normalized
from accum_impls._batches.rows import take_rows
from accum_impls.verify._model.float64 import widened
from tests.support.judging import error_of
from tests.support.objectives import streamed

SHAPE = BuiltinModel(vocabulary=11, width=8, mlp_width=8, layers=1, heads=2)
SUMS = ["ppo", "ilql", "class_weights"]
EXACT = [
    *((name, strategy) for name in SUMS for strategy in (token_normalized, fused, streamed)),
    ("contrastive", grad_cached),
]
tokens = st.lists(st.integers(0, 10), min_size=1, max_size=6)
rows = st.builds(lambda prompt, rest: Row([*prompt, *rest], len(prompt)), tokens, tokens)


def error(name, strategy, rows, cut, device="cpu"):
    task = BUILT_IN[name]
    torch.manual_seed(0)
    model = task.model(SHAPE).to(device)
    batch = placed(task.collate(rows, SHAPE), torch.device(device), "fp64")
    with widened():
        return error_of(
            lambda model: strategy(model, cut(batch), task.objective), model, batch, task.reference
        )


def test_the_command_knows_them_all():
    assert set(TASKS) == set(BUILT_IN) == {name for name, _ in EXACT}


@pytest.mark.parametrize(("name", "strategy"), EXACT)
@settings(max_examples=12)
@given(rows=st.lists(rows, min_size=1, max_size=7), data=st.data())
def test_any_split_is_exact(device, name, strategy, rows, data):
    rows = [*rows, Row([9, 3, 7, 7, 1, 2, 5, 8, 8, 4, 6, 1, 2], 7)]  # so that the gradient is not 0
    owners = data.draw(st.lists(st.integers(0, 3), min_size=len(rows), max_size=len(rows)))
    groups = [[row for row, owner in enumerate(owners) if owner == each] for each in set(owners)]
    cut = lambda batch: [take_rows(batch, group) for group in groups]  # noqa: E731
    assert error(name, strategy, rows, cut, device) < 1e-10


@pytest.mark.parametrize("name", SUMS)
def test_a_mean_of_means_is_not(name):
    ragged = [Row([1, 2, 3, 4, 5, 6, 7], 2), Row([8, 9, 1], 2), Row([2, 5, 1, 3], 3)]
    assert error(name, naive, ragged, lambda batch: split(batch, 1)) > 0.05
