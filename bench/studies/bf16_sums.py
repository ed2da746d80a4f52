"""The error of a bf16 model's gradient against k, with the running sum in bf16 and in fp32."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
import torch
from matplotlib.figure import Figure

from accum_bench.data.collate import collate
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.rows import encode
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.process import machine
from accum_bench.report.plots import STYLE, Plot
from accum_bench.results.schema import Environment
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.transformer import Transformer
from accum_impls import causal_lm, split, token_normalized, with_fp32_sums
from accum_impls.verify._comparison import distance
from accum_impls.verify._model.float64 import float64_copy
from accum_impls.verify._oracle import oracle_of
from accum_impls.verify._precision import gradient_of
from studies.harness import Out, Page, Redraw, Table, command_line, describe_machine, run_study

MICRO_BATCH, LENGTH, KS = 2, 32, (1, 4, 8, 16, 64, 256, 1024)
ERRORS_FILE, RUN_FILE = "errors.csv", "run.json"
_METHOD = (
    "The model is the built-in transformer with 2 layers of width 64, random weights and bf16 "
    "parameters. A window is k micro-batches of 2 docstrings, cut at 32 tokens. The error is the "
    "relative L2 distance from the full batch in float64. A plain loop adds into the bf16 .grad. "
    "token_normalized does the same below k = 16, and sums in fp32 from there on; in "
    "with_fp32_sums it always does. What is left with an fp32 sum is the rounding of forward and "
    "backward."
)


def plain_loop(model: torch.nn.Module, micro_batches: list[Any], objective: Any) -> None:
    count = sum(map(objective.count, micro_batches))
    for batch in micro_batches:
        (objective.loss(model, batch) / count).backward()


SUMS: dict[str, Callable[..., object]] = {
    "plain loop": plain_loop,
    "token_normalized": token_normalized,
    "with_fp32_sums": with_fp32_sums(token_normalized),
}


def _own_loss(batch: Any, model: torch.nn.Module) -> torch.Tensor:
    return model(**batch)["loss"]


def errors() -> pd.DataFrame:
    torch.manual_seed(0)
    examples = read_docstrings(2 * MICRO_BATCH * KS[-1]).sample
    tokenizer = WordTokenizer(examples, 512)
    rows = encode(examples, tokenizer, LENGTH, MICRO_BATCH * KS[-1]).rows
    shape = BuiltinModel(vocabulary=tokenizer.size, width=64, mlp_width=128, layers=2, heads=2)
    model, found = Transformer(shape).bfloat16(), {}
    for k in KS:
        batch = collate([rows[each % len(rows)] for each in range(MICRO_BATCH * k)])
        oracle = oracle_of(float64_copy(model), [partial(_own_loss, batch)])
        for name, strategy in SUMS.items():
            model.zero_grad()
            strategy(model, split(batch, MICRO_BATCH), causal_lm())
            found[k, name] = distance(gradient_of(model), oracle.gradient).relative
    return pd.Series(found).unstack().rename_axis("k")


def measure(out: Path) -> None:
    errors().to_csv(out / ERRORS_FILE, float_format="%.6g")
    run = {"command": command_line(), "environment": machine.describe([]).model_dump()}
    (out / RUN_FILE).write_text(json.dumps(run) + "\n", encoding="utf-8")


def draw(out: Path, plots: Path) -> Page:
    table = pd.read_csv(out / ERRORS_FILE, index_col="k")
    run = json.loads((out / RUN_FILE).read_bytes())
    plot = Plot("error-vs-k.png", "Gradient error against k", _METHOD)
    with mpl.rc_context(STYLE):
        figure = Figure((6, 3.6), layout="constrained")
        axes = figure.subplots()
        colours = ["#D55E00", "#0072B2", "#009E73"]
        (100 * table).plot(ax=axes, style=["o-", "o-", "x--"], color=colours)
        axes.set_xscale("log", base=2)
        axes.set_xticks(table.index, map(str, table.index))
        axes.set(xlabel="k, micro-batches in a window", ylabel="gradient error, %", ylim=0)
        figure.savefig(plots / plot.path, dpi=110)
    rows = [[k, *(f"{error:.2%}" for error in row)] for k, *row in table.itertuples()]
    return Page(
        "A running sum in bf16",
        [plot, Table(["k", *table.columns], rows)],
        run["command"],
        describe_machine(Environment(**run["environment"])),
        [ERRORS_FILE, RUN_FILE],
    )


def main(out: Out = Path("results/bf16-sums"), redraw: Redraw = False) -> None:
    """Plot the error of bf16 parameters' gradient against k, with and without fp32 sums."""
    run_study(out, partial(measure, out), draw, redraw)
