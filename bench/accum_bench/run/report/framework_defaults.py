"""Which strategy each framework's default amounts to. The facts are those of the survey."""

from typing import NamedTuple

import pandas as pd

from accum_bench.catalogue import entry_of
from accum_bench.report.phrases import relative_error, span

ABOUT_DEFAULTS = (
    "The frameworks did not run here: the last column is this run's result for the same "
    "arithmetic. Trainer and TRL also count one target too many in each of GPT-2's rows. "
    "accum-bench survey checks the versions that you have, and accum-bench audit your own script."
)


class Default(NamedTuple):
    frameworks: str
    strategies: tuple[str, ...]  # which differ only in when they sync


DEFAULTS = [
    Default("Trainer 5.27 and TRL 1.20, on Llama as a language model", ("token_normalized",)),
    Default(
        "Trainer 5.27, on BERT, RoBERTa, DistilBERT, T5 and Llama's classifiers", ("undivided",)
    ),
    Default(
        "Accelerate, Lightning, Ignite, DeepSpeed, and Trainer before 4.46", ("naive", "no_sync")
    ),
]


def framework_defaults(rows: pd.DataFrame) -> list[tuple[str, str, str, str]]:
    """Each with its strategy, and that one's verdict here in a word and in full."""
    return [
        (frameworks, " or ".join(names), *_outcome(rows[rows.strategy.isin(names)]))
        for frameworks, names in DEFAULTS
    ]


def _outcome(rows: pd.DataFrame) -> tuple[str, str]:
    if len(failed := rows[rows.verdict == "fail"]):
        errors = span([relative_error(each) for each in sorted(failed.float64_error)])
        some = f", in {len(failed)} of {len(rows)} configurations" * (len(failed) < len(rows))
        return "fail", f"✗ gradient off by {errors}{some}"
    if rows.empty or (rows.verdict != "pass").any():
        return "inconclusive", "? inconclusive" if len(rows) else "not run"
    if not (rows.k > 1).any():
        return "inconclusive", "not run with accumulation"
    entry = entry_of(rows.strategy.iloc[0])
    condition = f", but only while {entry.exact_when}" if entry.needs_equal_counts else ""
    return "pass", f"✓ equals the full batch{condition}"
