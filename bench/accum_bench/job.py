"""What the sweep and its ranks tell each other, through files in the launch's folder."""

import os
from pathlib import Path

from pydantic import Field

from accum_bench.schema import Configuration, Device, Frozen, Parallel, Record, Stage
from accum_bench.workloads.recipe import Recipe

JOB_FILE = "job.json"
PROGRESS_FILE = "progress.jsonl"
ERROR_FILES = "error-*.json"


class Task(Frozen):
    stage: Stage
    configuration: int
    window: int = 0
    repeat: int = 0


class Job(Frozen):
    """One launch: tasks that share a workload, a device and a way to spread the model."""

    recipe: Recipe
    device: Device
    ranks: int
    parallel: Parallel = "none"
    nodes: int = 1
    is_first_node: bool = True
    steps: int
    configurations: list[Configuration]
    tasks: list[Task]
    oracle_folder: Path
    timeout: float
    sweep_pid: int = Field(default_factory=os.getpid)
    users_folder: Path = Field(default_factory=Path.cwd)


class Progress(Frozen):
    """The first node writes one line when it is set up, and one after each task."""

    records: list[Record]


class RankError(Frozen):
    time: float
    message: str
