"""What a calibration stores: `calibration.json`, and one row a trial in `trials.csv`."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from accum_bench.results.schema import Environment

SUMMARY_FILE = "calibration.json"
TRIALS_FILE = "trials.csv"


class Trial(NamedTuple):
    specimen: str
    true_cause: str  # empty for a correct specimen
    ranks: int
    parallel: str
    precision: str
    k: int
    verdict: str
    cause: str
    assert_close_flags: bool
    norm_flags: bool
    replay: str  # only where the verifier's answer is not the true one


class Command(BaseModel):
    """A default `accum-bench verify`, from start to exit."""

    specimen: str
    true_cause: str | None
    ranks: int
    parallel: str
    verdict: str
    cause: str | None
    seconds: float


class Footprint(BaseModel):
    """One `check` on a large model."""

    strategy: str
    parameters: int
    k: int
    verdict: str
    growth_mib: float  # of the resident set, at its peak
    seconds: float


class Calibration(BaseModel):
    format: Literal[1] = 1
    started: str
    command: str
    environment: Environment
    commands: list[Command]
    footprints: list[Footprint]
