"""What the sweep and its ranks tell each other, through files in the launch's folder."""

from pathlib import Path

from accum_bench.schema import Configuration, Device, Frozen, Record, Stage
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
    """One launch: tasks that share a workload, a device and a number of ranks."""

    recipe: Recipe
    device: Device
    ranks: int
    steps: int
    configurations: list[Configuration]
    tasks: list[Task]
    oracle_folder: Path
    timeout: float
    sweep_pid: int


class Progress(Frozen):
    """Rank 0 writes one line when it is set up, and one after each task."""

    records: list[Record]


class RankError(Frozen):
    time: float
    message: str
