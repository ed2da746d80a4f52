"""`run` judges what `check` can, and does not time what it cannot judge."""

import pandas as pd
import pytest
import torch
from torch import nn

from accum_bench.run.worker.recomputation import can_recompute
from tests.bench.conftest import accum_bench

pytestmark = pytest.mark.timeout(400)

OWN = """
import torch
from accum_impls import Objective

def t5():
    from transformers import T5Config, T5ForConditionalGeneration
    sizes = dict(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    labels = torch.randint(1, 20, (6, 6)).masked_fill(torch.ones(6, 6).triu(1).bool(), -100)
    count = lambda batch: (batch["labels"] != -100).sum()
    objective = Objective(lambda model, batch: model(**batch).loss * count(batch), count)
    return model, {"input_ids": torch.randint(1, 20, (6, 5)), "labels": labels}, objective

def only_fp32():
    def loss(model, x):
        if x.dtype != torch.float32:
            raise RuntimeError("this kernel needs fp32")
        return model(x).square().sum()
    return torch.nn.Linear(2, 2), torch.randn(6, 2), Objective(loss, len)

def noisy():
    loss = lambda model, x: (model(x) - torch.randn_like(x)).square().sum()
    return torch.nn.Linear(2, 2), torch.randn(6, 2), Objective(loss, len)
"""


def run(folder, workload, more):
    (folder / "own.py").write_text(OWN)
    options = "--batch 6 --micro-batch 2 --ranks 1 --steps 1 --repeats 1 --device cpu --out out"
    done = accum_bench(folder, f"run --workload own.py:{workload} {options} {more}")
    return done, pd.read_csv(folder / "out/summary.csv")


def test_a_model_whose_blocks_fill_a_cache(tmp_path):
    pytest.importorskip("transformers")
    done, table = run(tmp_path, "t5", "--strategy naive --strategy token_normalized")
    assert (done.returncode, list(table.verdict)) == (0, ["fail", "pass"]), done.stderr


@pytest.mark.parametrize(
    ("workload", "more", "cause", "status"),
    [
        ("only_fp32", "", "this kernel needs fp32", "unjudged"),
        ("noisy", "--time-anyway", "random even with its dropout off", "ok"),
    ],
)
def test_the_cause_comes_before_any_timing(tmp_path, workload, more, cause, status):
    done, table = run(tmp_path, workload, f"--strategy token_normalized {more}")
    assert (done.returncode, list(table.status)) == (3, [status]), done.stderr
    (said,) = [line for line in done.stderr.splitlines() if line.startswith("No verdict")]
    assert (cause in said, cause in table.note[0]) == (True, True)
    assert table.step_ms.notna().all() == (status == "ok")


class Scaled(nn.Linear):
    def forward(self, x, state):
        state["scale"] *= state["growth"]
        return (super().forward(x) * state["scale"]).tanh()


@pytest.mark.parametrize("growth", [1, 2])
def test_a_second_run_that_differs_in_silence_is_noticed(growth):
    class Work:
        def build_model(self):
            return nn.ModuleList([Scaled(2, 2)])

        def few_rows(self):
            return torch.randn(2, 2)

        def mean_loss(self, rows, device, precision):
            return lambda model: model[0](rows, {"scale": 1, "growth": growth}).sum()

        def checking(self, precision):
            return torch.enable_grad()

    assert can_recompute(Work(), torch.device("cpu")) == (growth == 1)
