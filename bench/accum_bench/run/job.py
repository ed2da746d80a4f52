"""What the sweep and its ranks tell each other."""

from pathlib import Path

from pydantic import Field

from accum_bench.catalogue import is_users_own
from accum_bench.results.schema import (
    TRAINING_STAGES,
    Configuration,
    Device,
    Frozen,
    Parallel,
    Record,
    Source,
    Stage,
    Training,
)
from accum_bench.workloads.recipe import Recipe, StoredRecipe


class Task(Frozen):
    stage: Stage
    configuration: int
    window: int = 0  # or a training's step
    repeat: int = 0  # or its data seed


def for_training(workload: str) -> str:
    """The name of the recipe that holds the workload's rows for --train."""
    return f"{workload}, for training"


def recipe_for(recipes: dict[str, Recipe], workload: str, first: Task) -> Recipe:
    """A launch that trains does nothing else."""
    return recipes[for_training(workload) if first.stage in TRAINING_STAGES else workload]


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
    training: list[Training] = Field(default_factory=list)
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
