"""What the library costs beside the model's own work: time, memory, imbalance and planning."""

import json
import time
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import nn

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row, window_rows
from accum_bench.measure.memory import bytes_of, peak_of
from accum_bench.process import machine
from accum_bench.results.schema import Environment
from accum_bench.results.statistics import estimate
from accum_bench.suites.suite import load_suite
from accum_bench.workloads.prepare import prepare_workloads
from accum_bench.workloads.recipe import TextRecipe
from accum_bench.workloads.runtime.text import TextWork
from accum_impls import causal_lm, fused, split, split_by_tokens, token_normalized
from studies.harness import Out, Page, Redraw, Table, command_line, describe_machine, run_study

Pieces = list[Any]
Loop = Callable[[nn.Module, Pieces], None]

RESULTS_FILE = "results.json"
BATCH, MICRO_BATCH, BUDGET, WINDOWS = 32, 4, 1024, 40
SMALL = str(resources.files("accum_bench.peers") / "models" / "small.json")


def by_hand(model: nn.Module, pieces: Pieces) -> None:
    for piece in pieces:
        (model(**piece)["loss"] / len(pieces)).backward()


def plain(model: nn.Module, pieces: Pieces) -> None:
    token_normalized(model, pieces, causal_lm())


def tuned(model: nn.Module, pieces: Pieces) -> None:
    fused(model, pieces, causal_lm(chunked_head=True))


def stepper(recipe: TextRecipe) -> tuple[nn.Module, Callable[[Loop, Pieces], None]]:
    model = TextWork(recipe).build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step(loop: Loop, pieces: Pieces) -> None:
        loop(model, pieces)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def seconds(function: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def equal_pieces(k: int, length: int) -> Pieces:
    return split(collate([Row(list(range(1, length + 1)), 1)] * (k * MICRO_BATCH)), MICRO_BATCH)


def time_against_a_hand_written_loop(recipe: TextRecipe, pairs: int) -> list[float]:
    (_, step), pieces, ratios = stepper(recipe), equal_pieces(BATCH // MICRO_BATCH, 64), []
    for pair in range(1 + pairs):  # the first warms up
        taken = {loop: seconds(step, loop, pieces) for loop in (plain, by_hand)[:: (-1) ** pair]}
        ratios.append(taken[plain] / taken[by_hand])
    return ratios[1:]


def peaks_at_k_2_and_64(recipe: TextRecipe, loop: Loop) -> list[int]:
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


def planning(recipe: TextRecipe) -> dict[str, float]:
    found = {}
    for rows in (10_000, 100_000):
        batch = collate(window_rows(recipe.rows, rows, 0))
        found[str(rows)] = min(seconds(split_by_tokens, batch, BUDGET) for _ in range(3))
    (_, step), pieces = stepper(recipe), split_by_tokens(collate(recipe.rows[:200]), BUDGET)
    step(tuned, pieces[:1])
    return found | {"step of 200": seconds(step, tuned, pieces)}


def table(raw: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
    for model, ratios in raw["time"].items():
        figure = "{:.3f} ({:.3f}–{:.3f})".format(*estimate(ratios))
        lines.append((f"token_normalized ÷ a hand-written loop, {model} model", figure))
    for name, (short, long) in raw["memory"].items():
        lines.append((f"peak of tensors at k = 64 ÷ k = 2, {name}", f"{long / short:.3f}"))
    uneven, times = raw["imbalance"], raw["planning"]
    share = times["10000"] / (50 * times["step of 200"])
    return [
        *lines,
        (
            f"the busier of two ranks' padded tokens ÷ the mean, in {len(uneven)} windows",
            f"{mean(uneven):.3f} on average, {max(uneven):.3f} at most",
        ),
        ("split_by_tokens on 10,000 rows", f"{times['10000']:.2f} s, {share:.3%} of their step"),
        ("on 100,000 rows", f"{times['100000'] / times['10000']:.1f} times as long"),
    ]


def measure(out: Path, data: str | None, tokenizer: str | None) -> None:
    options = {"data": data, "tokenizer": tokenizer, "steps": WINDOWS}
    given = {name: value for name, value in options.items() if value}
    built_in = prepare_workloads(load_suite("peers", {}), out, print)[0].recipe
    prepared = prepare_workloads(load_suite("peers", given | {"model": SMALL}), out, print)[0]
    small = prepared.recipe
    assert isinstance(small, TextRecipe)
    assert isinstance(built_in, TextRecipe)
    raw = {
        "command": command_line(),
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
    (out / RESULTS_FILE).write_text(json.dumps(raw) + "\n", encoding="utf-8")


def draw(out: Path, plots: Path) -> Page:
    raw = json.loads((out / RESULTS_FILE).read_bytes())
    method = (
        f"A batch has {BATCH} rows, and a micro-batch {MICRO_BATCH} rows or {BUDGET:,} tokens. The "
        "model is the small Llama of accum-bench peers unless said. The two loops take turns on "
        "rows of 64 tokens, and brackets hold 95% intervals over those pairs. The step of 10,000 "
        "rows is taken as 50 times that of 200."
    )
    return Page(
        "The library's own costs",
        [Table(["what", "measured"], table(raw)), method],
        raw["command"],
        describe_machine(Environment(**raw["environment"])),
        [RESULTS_FILE],
    )


def main(
    out: Out = Path("results/overheads"),
    data: str | None = None,
    tokenizer: str | None = None,
    redraw: Redraw = False,
) -> None:
    """Measure the library's own time and memory, the ranks' balance, and planning a split."""
    run_study(out, partial(measure, out, data, tokenizer), draw, redraw)
