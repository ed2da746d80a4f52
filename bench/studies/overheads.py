"""What the library costs beside the model's own work: time, memory, imbalance and planning."""

import argparse
import json
import shlex
import sys
import time
from functools import partial
from importlib import resources
from pathlib import Path
from statistics import mean

import torch

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row, window_rows
from accum_bench.errors import refusing
from accum_bench.measure.memory import bytes_of, peak_of
from accum_bench.process import machine
from accum_bench.report import own_files
from accum_bench.report.phrases import describe_hardware
from accum_bench.results import store
from accum_bench.results.statistics import estimate
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.runtime.text import TextWork
from accum_impls import causal_lm, fused, split, split_by_tokens, token_normalized

BATCH, MICRO_BATCH, BUDGET, WINDOWS = 32, 4, 1024, 40
SMALL = str(resources.files("accum_bench.peers") / "models" / "small.json")


def by_hand(model, pieces):
    for piece in pieces:
        (model(**piece)["loss"] / len(pieces)).backward()


def plain(model, pieces):
    token_normalized(model, pieces, causal_lm())


def tuned(model, pieces):
    fused(model, pieces, causal_lm(chunked_head=True))


def stepper(recipe):
    model = TextWork(recipe).build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(loop, pieces):
        loop(model, pieces)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def equal_pieces(k: int, length: int):
    return split(collate([Row(list(range(1, length + 1)), 1)] * (k * MICRO_BATCH)), MICRO_BATCH)


def time_against_a_hand_written_loop(recipe, pairs: int) -> list[float]:
    (_, step), pieces, ratios = stepper(recipe), equal_pieces(BATCH // MICRO_BATCH, 64), []
    for pair in range(1 + pairs):  # the first warms up
        taken = {loop: seconds(step, loop, pieces) for loop in (plain, by_hand)[:: (-1) ** pair]}
        ratios.append(taken[plain] / taken[by_hand])
    return ratios[1:]


def peaks_at_k_2_and_64(recipe, loop) -> list[int]:
    model, step = stepper(recipe)
    step(loop, equal_pieces(1, 8))
    resident = 3 * bytes_of(model.parameters())  # with AdamW's two averages
    steps = (partial(step, loop, equal_pieces(k, 16)) for k in (2, 64))
    return [peak_of(each, torch.device("cpu"), resident).allocated for each in steps]


def imbalance(rows: list[Row], window: int) -> float:
    batch = collate(window_rows(rows, BATCH, window))
    shares = (split_by_tokens(batch, BUDGET, rank=rank, ranks=2) for rank in range(2))
    padded = [sum(piece["labels"].numel() for piece in share) for share in shares]
    return max(padded) / mean(padded)


def planning(recipe) -> dict[str, float]:
    found = {}
    for rows in (10_000, 100_000):
        batch = collate(window_rows(recipe.rows, rows, 0))
        found[str(rows)] = min(seconds(split_by_tokens, batch, BUDGET) for _ in range(3))
    (_, step), pieces = stepper(recipe), split_by_tokens(collate(recipe.rows[:200]), BUDGET)
    step(tuned, pieces[:1])
    return found | {"step of 200": seconds(step, tuned, pieces)}


def table(raw) -> list[tuple[str, str]]:
    lines = []
    for model, ratios in raw["time"].items():
        figure = "{:.3f} ({:.3f}–{:.3f})".format(*estimate(ratios))
        lines.append((f"`token_normalized` ÷ a hand-written loop, {model} model", figure))
    for name, (short, long) in raw["memory"].items():
        lines.append((f"peak of tensors at k = 64 ÷ k = 2, `{name}`", f"{long / short:.3f}"))
    uneven, times = raw["imbalance"], raw["planning"]
    share = times["10000"] / (50 * times["step of 200"])
    return [
        *lines,
        (
            f"the busier of two ranks' padded tokens ÷ the mean, in {len(uneven)} windows",
            f"{mean(uneven):.3f} on average, {max(uneven):.3f} at most",
        ),
        ("`split_by_tokens` on 10,000 rows", f"{times['10000']:.2f} s, {share:.3%} of their step"),
        ("on 100,000 rows", f"{times['100000'] / times['10000']:.1f} times as long"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/overheads"))
    parser.add_argument("--data")
    parser.add_argument("--tokenizer")
    options = vars(parser.parse_args())
    store.require_unused(out := options.pop("out"))
    given = {name: value for name, value in options.items() if value} | {"steps": WINDOWS}
    built_in = prepare_workloads(load_suite("peers", {}), out, print)[0].recipe
    prepared = prepare_workloads(load_suite("peers", given | {"model": SMALL}), out, print)[0]
    small = prepared.recipe
    raw = {
        "command": shlex.join(["nox", "-s", "overheads", "--", *sys.argv[1:]]),
        "environment": machine.describe([]).model_dump(),
        "data_sha256": prepared.workload.data_sha256,
        "time": {
            "small": time_against_a_hand_written_loop(small, 12),
            "built-in": time_against_a_hand_written_loop(built_in, 150),
        },
        "memory": {
            "token_normalized": peaks_at_k_2_and_64(small, plain),
            "tuned": peaks_at_k_2_and_64(small, tuned),
        },
        "imbalance": [imbalance(small.rows, window) for window in range(WINDOWS)],
        "planning": planning(small),
    }
    page = "\n".join(
        [
            "# The library's own costs\n\n| | |\n|---|---|",
            *(f"| {what} | {figure} |" for what, figure in table(raw)),
            f"\nBatch {BATCH}, with {MICRO_BATCH} rows or {BUDGET:,} tokens a micro-batch, on the "
            "small Llama of `peers` unless said. The two loops take turns on rows of 64 tokens, "
            "and brackets hold 95% intervals over those pairs. The step of 10,000 rows is taken as "
            "50 times that of 200.",
            f"\n```sh\n{raw['command']}\n```\n\n{describe_hardware(machine.describe([]))}; torch "
            f"{torch.__version__}. The raw figures are in [results.json](results.json).\n",
        ]
    )
    files = {"results.json": json.dumps(raw) + "\n", "README.md": page}
    own_files.write(out, {name: text.encode() for name, text in files.items()})
    print(page)


if __name__ == "__main__":
    with refusing("overheads"):
        main()
