"""Single-process timings, for trying a change quickly. Nothing here asserts a speed."""

from functools import partial

import pytest
import torch

from accum_bench.catalogue import CATALOGUE, takes
from accum_bench.data.collate import collate
from accum_bench.measure.clock import synchronize
from accum_bench.run.worker.strategies import ConfiguredStrategy
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.runtime.text import TextWork
from accum_bench.workloads.transformer import Transformer
from accum_impls import split, split_by_tokens

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, MICRO_BATCH = 16, 4


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return prepare_workloads(load_suite("default", {}), tmp_path_factory.getbasetemp(), print)[
        0
    ].recipe


@pytest.mark.benchmark(group=f"step on {DEVICE}", min_rounds=10, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("strategy", [name for name in CATALOGUE if takes(name, "causal_lm")])
def test_step(benchmark, recipe, strategy):
    torch.manual_seed(0)
    model = Transformer(recipe.model).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    entrant = ConfiguredStrategy(strategy, MICRO_BATCH, TextWork(recipe))
    loaded = entrant.load(recipe.rows[:BATCH])

    def step():
        optimizer.zero_grad()
        entrant.accumulate(model, loaded, "fp32", None)
        optimizer.step()
        synchronize(DEVICE)

    benchmark(step)
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.benchmark(group="splitting 1,024 rows")
@pytest.mark.parametrize(
    "cut",
    [partial(split, rows=4), partial(split_by_tokens, max_tokens=512)],
    ids=["split", "split_by_tokens"],
)
def test_splitting(benchmark, recipe, cut):
    pieces = benchmark(cut, collate((recipe.rows * 32)[:1024]))
    assert sum(len(piece["labels"]) for piece in pieces) == 1024
