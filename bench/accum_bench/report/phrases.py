"""How figures and things are put into words, the same on the pages and in the terminal."""

import math
from statistics import median
from typing import Any

from accum_bench.catalogue import FULL_BATCH
from accum_bench.results.schema import (
    SHARDED,
    Environment,
    Workload,
)

DEVICE_NAMES = {"cpu": "CPU", "cuda": "GPU"}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    if math.isnan(value):
        return ""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def with_interval(value: float, low: float, high: float, unit: str = "") -> str:
    interval = "" if math.isnan(low) else f" ({number(low)}–{number(high)})"
    return f"{number(value)}{unit}{interval}"


def relative_error(value: float) -> str:
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "not finite"
    return f"{value:,.{0 if value >= 0.1 else 1}%}" if value >= 1e-3 else f"{value:.0e}"


def span(texts: list[str]) -> str:
    """The first and the last of ordered values."""
    return texts[0] if texts[0] == texts[-1] else f"{texts[0]} to {texts[-1]}"


def listing(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def setting(row: Any) -> str:
    """A summary row's strategy and size."""
    size = "" if row.strategy == FULL_BATCH else f" at micro-batch {row.micro_batch}"
    sync = " with sync_each" if row.sync_each else ""
    return f"{row.strategy}{size}{sync}"


def amount(size: int) -> str:
    """A number of bytes."""
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / MIB:.4g} MiB"


def place(ranks: int, parallel: str, nodes: int) -> str:
    """DDP goes without saying."""
    sharding = f" under {parallel.upper()}" if parallel in SHARDED else ""
    across = f" across {nodes} nodes" if min(ranks, nodes) > 1 else ""
    return plural(ranks, "rank") + across + sharding


def called(strategy: str) -> str:
    """A strategy's name in code."""
    return strategy.rpartition(":")[2]


def scenario_title(row: Any) -> str:
    return f"{row.workload}: {DEVICE_NAMES[row.device]}, {row.precision}, batch {row.batch}"


def describe_model(workload: Workload) -> str:
    size = workload.parameters
    count = f"{number(size / 1e6)}M" if size >= 1e5 else f"{size:,}"
    if not workload.vocabulary:
        return f"{workload.model}, {count} parameters"
    head = f" (the head is {workload.head_parameters / size:.0%} of the parameters)"
    return (
        f"{workload.model}, {'stored' if workload.pretrained else 'random'} weights, "
        f"{count} parameters, vocabulary {workload.vocabulary:,}"
    ) + (head if workload.loss == "causal_lm" else "")


def describe_data(workload: Workload) -> str:
    if not (lengths := workload.lengths):
        return f"the first {plural(workload.rows_used, 'row')} of {workload.data}"
    unwanted = workload.rows_unwanted
    others = f" and {unwanted:,} for a label or weight of 0 or false" if unwanted else ""
    share = f", {sum(workload.targets) / sum(lengths):.0%} of them targets"
    share = "" if workload.head == "sequence-classification" else share  # a row has one
    return (
        f"{workload.data}, {workload.rows_used:,} of {plural(workload.rows_read, 'row')} drawn at "
        f"random; {min(lengths)} to {max(lengths)} tokens (median {median(lengths):.0f}){share}; "
        f"{workload.rows_truncated:,} cut at {workload.max_length} tokens, "
        f"{workload.rows_skipped - unwanted:,} passed over for having no target{others}"
    )


def describe_hardware(environment: Environment) -> str:
    host = (
        f"{environment.cpu}, {plural(environment.cores, 'core')}, "
        f"{environment.memory_gib:.0f} GiB, {environment.system}"
    )
    gpus = [f"{environment.gpus.count(name)} × {name}" for name in dict.fromkeys(environment.gpus)]
    return "; ".join([*gpus, host])


MIB = 2**20
