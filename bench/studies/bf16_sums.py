"""The error of a bf16 model's gradient against k, with the running sum in bf16 and in fp32."""

import argparse
import io
import shlex
import sys
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from accum_bench.data.collate import collate
from accum_bench.data.docstrings import read_docstrings
from accum_bench.data.rows import encode
from accum_bench.data.tokenizer import WordTokenizer
from accum_bench.errors import refusing
from accum_bench.process import machine
from accum_bench.report import own_files
from accum_bench.report.phrases import describe_hardware
from accum_bench.results import store
from accum_bench.suites.suite import BuiltinModel
from accum_bench.workloads.transformer import Transformer
from accum_impls import causal_lm, split, token_normalized, with_fp32_sums
from accum_impls.verify._comparison import distance
from accum_impls.verify._model.float64 import float64_copy
from accum_impls.verify._oracle import oracle_of
from accum_impls.verify._precision import gradient_of

MICRO_BATCH, LENGTH, KS = 2, 32, (1, 4, 8, 16, 64, 256, 1024)
PAGE = """# A running sum in bf16

![Gradient error against k](error-vs-k.png)

{table}

The model is the built-in transformer with 2 layers of width 64, random weights and bf16 parameters.
A window is k micro-batches of 2 docstrings, cut at 32 tokens. The error is the relative L2 distance
from the full batch in float64. A plain loop adds into the bf16 `.grad`. `token_normalized` does the same
below k = 16, and sums in fp32 from there on; in `with_fp32_sums` it always does. What is left with an
fp32 sum is the rounding of forward and backward.

```sh
{command}
```

{hardware}; torch {torch}. The figures are in [errors.csv](errors.csv).
"""  # noqa: E501


def plain_loop(model, micro_batches, objective) -> None:
    count = sum(map(objective.count, micro_batches))
    for batch in micro_batches:
        (objective.loss(model, batch) / count).backward()


SUMS = {
    "plain loop": plain_loop,
    "token_normalized": token_normalized,
    "with_fp32_sums": with_fp32_sums(token_normalized),
}


def errors() -> pd.DataFrame:
    torch.manual_seed(0)
    examples = read_docstrings(2 * MICRO_BATCH * KS[-1]).sample
    tokenizer = WordTokenizer(examples, 512)
    rows = encode(examples, tokenizer, LENGTH, MICRO_BATCH * KS[-1]).rows
    shape = BuiltinModel(vocabulary=tokenizer.size, width=64, mlp_width=128, layers=2, heads=2)
    model, found = Transformer(shape).bfloat16(), {}
    for k in KS:
        batch = collate([rows[each % len(rows)] for each in range(MICRO_BATCH * k)])
        oracle = oracle_of(float64_copy(model), [lambda m, b=batch: m(**b)["loss"]])
        for name, strategy in SUMS.items():
            model.zero_grad()
            strategy(model, split(batch, MICRO_BATCH), causal_lm())
            found[k, name] = distance(gradient_of(model), oracle.gradient).relative
    return pd.Series(found).unstack().rename_axis("k")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/bf16-sums"))
    store.require_unused(out := parser.parse_args().out)
    table = errors()
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    (100 * table).plot(
        ax=axes, style=["o-", "o-", "x--"], color=["#D55E00", "#0072B2", "#009E73"], grid=True
    )
    axes.set_xscale("log", base=2)
    axes.set_xticks(KS, map(str, KS))
    axes.set(xlabel="k, micro-batches in a window", ylabel="gradient error, %", ylim=0)
    figure.savefig(plot := io.BytesIO(), format="png", dpi=120)
    lines = [f"| k | {' | '.join(table.columns)} |", "|--:|--:|--:|--:|"]
    lines += [f"| {k} | {' | '.join(f'{e:.2%}' for e in row)} |" for k, *row in table.itertuples()]
    page = PAGE.format(
        table="\n".join(lines),
        command=shlex.join(["nox", "-s", "bf16_sums", "--", *sys.argv[1:]]),
        hardware=describe_hardware(machine.describe([])),
        torch=torch.__version__,
    )
    texts = {"README.md": page, "errors.csv": table.to_csv(float_format="%.6g")}
    files = {name: text.encode() for name, text in texts.items()}
    own_files.write(out, files | {"error-vs-k.png": plot.getvalue()})


if __name__ == "__main__":
    with refusing("bf16_sums"):
        main()
