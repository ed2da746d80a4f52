"""What the sweep and its ranks tell each other."""

from pathlib import Path

from pydantic import Field

from accum_bench.catalogue import is_users_own
from accum_bench.results.schema import (
    Configuration,
    Device,
    Frozen,
    Parallel,
    Record,
    Source,
    Stage,
)
from accum_bench.workloads.recipe import Recipe, StoredRecipe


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
    users_folder: Path = Field(default_factory=Path.cwd)

    @property
    def runs_users_code(self) -> bool:
        workload = self.recipe.source if isinstance(self.recipe, StoredRecipe) else ""
        return any(map(is_users_own, (workload, *(each.strategy for each in self.configurations))))


class Progress(Frozen):
    """The first node writes one line when it is set up, and one after each task."""

    records: list[Record]
    sources: list[Source] = Field(default_factory=list)  # what the user's code has read meanwhile
