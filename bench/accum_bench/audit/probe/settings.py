"""What the auditor tells the probe, and the marks that the probe leaves for it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import cache

FOLDER_VARIABLE = "ACCUM_BENCH_PROBE"
SETTINGS_FILE = "settings.json"
# In a run's folder.
MARKS, RECORDS, LAYERS, TEMPORARY, LOG = "marks", "records", "layers", "tmp", "log"
DOWNLOADS = "downloads"
SUMMARY = "summary"  # in RECORDS
HIDDEN_ERRORS = "hidden-errors"  # in TEMPORARY: what other programs said, and the log did not get
DENIED = "Permission denied"
NEAR_STEPS = 6  # an end of the epoch that is this near is reached at any cost


@dataclass(frozen=True)
class Settings:
    folder: str
    auditor_pid: int
    steps: int
    batch: int
    micro_batch: int
    accum_steps: int
    row_counts: list[int]  # the sizes that a batch has in either run
    across_ranks: bool  # whether the two runs have different numbers of ranks
    guard: str  # overlay, landlock or probe
    caches: list[str]  # the folders whose downloads are kept
    work: list[str]  # the working directory, and then the paths that the command names
    is_one_run: bool = False  # which is only observed
    may_shuffle: bool = True  # not where the reference read its rows in order
    row_order: str = "guess"  # or how ranks share a step's rows: interleaved, in_turn or contiguous
    width: str = "float32"  # float64, or own to leave the script's precision alone
    goes_on: bool = False  # past `steps`, to the epoch's end and while steps are cheap
    patience_s: float = 0  # for getting to the epoch's end
    may_shorten: bool = True  # a loader's epoch in another run, so that no patience is needed
    later_steps: tuple[int, ...] | None = None  # those that the reference has recorded
    last_step: int = 0  # the reference's
    skipped_loader: str = ""
    skipped_batches: int = 0  # at the start of each of that loader's epochs
    skipped_steps: int = 0


@cache
def settings() -> Settings:
    with open(os.path.join(os.environ[FOLDER_VARIABLE], SETTINGS_FILE), encoding="utf-8") as file:
        return Settings(**json.load(file))


@cache
def mark(name: str) -> None:
    """An empty file, which outlives a crash and needs no lock between ranks."""
    with open(os.path.join(settings().folder, MARKS, name), "w"):
        pass
