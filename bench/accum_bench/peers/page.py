"""Draws a peers' folder from its results.jsonl alone."""

from collections.abc import Iterable
from pathlib import Path

from accum_bench.peers.entrants import ENTRANTS
from accum_bench.peers.findings import answer
from accum_bench.peers.plots import draw_plots
from accum_bench.peers.summary import CSV_COLUMNS, outcome, summarize
from accum_bench.report import own_files
from accum_bench.report.answer import Report
from accum_bench.report.facts import facts_of, notices_of
from accum_bench.report.phrases import DEVICE_NAMES, number, plural, relative_error
from accum_bench.report.renderer import render
from accum_bench.report.table import Column, interval, lines_of, verdict_column, write_csv
from accum_bench.results import store
from accum_bench.results.schema import Header

_PARTICULAR_TO_A_CPU = (
    "These are a CPU's figures. Skipping padding and the logits of prompts saves arithmetic on any "
    "device. Much of the rest is likely to be particular to a CPU: there a large fresh tensor "
    "faults page by page, which adding in place and the head's reused buffers avoid, and one more "
    "micro-batch is cheap. A GPU's caching allocator has no such faults."
)


def write_report(folder: Path) -> Report:
    results = store.load(folder)
    frame = summarize(results)
    found, device = answer(results, frame), frame.device.iloc[0]
    winners = {found.winner} if found.winner is not None else set()
    columns = [
        Column("entrant", "strategy", numeric=False),
        Column("micro-batch", "micro_batch"),
        verdict_column(winners),
        Column("gradient error", "grad_error", lambda row: relative_error(row.grad_error)),
        Column(f"{DEVICE_NAMES[device]} tokens/s", "tokens_per_s", interval("tokens_per_s")),
        Column("÷ the fastest peer at the limit", "speed_ratio", interval("speed_ratio")),
        Column("tensors, MiB", "peak_mib", lambda row: number(row.peak_mib)),
        Column("resident growth, MiB", "resident_mib", lambda row: number(row.resident_mib)),
        Column("padded ÷ real", "padded_per_real", lambda row: number(row.padded_per_real)),
        Column("passes a step", "k", lambda row: f"{row.k:.3g}"),
        Column("useful FLOP/s ÷ best", "useful_share", lambda row: f"{row.useful_share:.0%}"),
        Column("status", "status", numeric=False),
        *([Column("note", "note", numeric=False)] if frame.note.any() else []),
    ]
    content = {
        "answers": [found],
        "notices": (_about_the_cpu(frame.strategy) if device == "cpu" else [])
        + notices_of(results),
        "columns": columns,
        "lines": lines_of(frame, columns, winners),
        "legend": _legend(results.header),
        "strategies": {name: ENTRANTS[name].does for name in frame.strategy.unique()},
        "facts": facts_of(results),
        "command": results.header.command,
    }
    with own_files.draft_for(folder) as draft:
        write_csv(frame, draft / "summary.csv", CSV_COLUMNS)
        render(draft, content | {"plots": draw_plots(draft, frame)})
    return Report([found], outcome(frame))


def _about_the_cpu(entrants: Iterable[str]) -> list[str]:
    fallbacks = dict.fromkeys(ENTRANTS[name].fallback_on_a_cpu for name in entrants)
    return [_PARTICULAR_TO_A_CPU, *(f"On a CPU, {each}." for each in fallbacks if each)]


def _legend(header: Header) -> str:
    return (
        "All train the same model on the same rows, with the same AdamW, precision and threads; "
        f"the tokens that reach the model are checked. A turn is a warm-up and an epoch of "
        f"{plural(header.steps, 'step')} in a fresh process, and there were "
        f"{plural(header.repeats, 'round')} in shuffled order. Brackets hold 95% intervals. A size "
        "that is screened lost the first round to another, and ran no further. Gradient error is "
        "one window's relative L2 distance, in fp32, from the float64 oracle."
    )
