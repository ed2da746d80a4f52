"""Why a child did not finish, read from what it printed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from accum_bench.results.schema import FailureStatus


class ChildFailure(NamedTuple):
    status: FailureStatus
    message: str
    log: str


def failure_in(log: str, messages: Sequence[str] = ()) -> ChildFailure:
    """When one rank dies the others raise too, so this looks for the first cause."""
    if line := out_of_memory_line("\n".join(messages) or log):
        return ChildFailure("oom", line[:400], log)
    # torchrun ends the surviving ranks with SIGTERM, and one that loses another may abort.
    consequences = {"SIGTERM", "SIGABRT"} if messages else {"SIGTERM"}
    if signals := set(re.findall(r"\bSIG[A-Z]{3,4}\b", log)) - consequences:
        return ChildFailure("crash", f"a rank was ended by {min(signals)}", log)
    messages = [*messages, *re.findall(r"^(?:\[rank\d+\]: )?(\w+Error\b.{,400})", log, re.M)]
    return ChildFailure(
        "crash", messages[0] if messages else "a rank exited without a message", log
    )


def out_of_memory_line(text: str) -> str:
    from accum_impls.bench_api import OUT_OF_MEMORY  # only after a failure, since it loads torch

    return next(filter(OUT_OF_MEMORY.search, text.splitlines()), "").strip()
