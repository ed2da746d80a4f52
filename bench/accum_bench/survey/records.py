"""The records of a survey's results.jsonl."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from accum_bench.frameworks.catalogue import FRAMEWORKS
from accum_bench.results import store
from accum_bench.results.schema import FORMAT, Environment, Footer, Frozen, Resumed, Source
from accum_bench.survey.catalogue import ODD_ROWS, OUT_OF_MEMORY


class Entrant(Frozen):
    framework: str
    variant: str
    versions: dict[str, str]  # of the packages in its environment
    missing: list[str]

    @property
    def version(self) -> str:
        return self.versions.get(FRAMEWORKS[self.framework].package, "")

    @property
    def title(self) -> str:
        return " ".join(
            filter(None, (FRAMEWORKS[self.framework].title, self.version, self.variant))
        )


class Model(Frozen):
    name: str
    model_type: str
    head: str
    given: dict[str, Any] = Field(default_factory=dict)  # its config, if not the default
    obstacle: str = ""


class Task(Frozen):
    """`entrant` and `model` are positions in the header."""

    entrant: int
    model: int
    scenario: str
    ranks: int


class Header(Frozen):
    kind: Literal["survey"] = "survey"
    format: int = FORMAT
    started: str
    command: str
    environment: Environment
    entrants: list[Entrant]
    models: list[Model]
    scenarios: list[str]
    ranks: list[int]
    all_models: bool
    workarounds: dict[str, tuple[str, str]]  # what each does, and its lines as they were run
    sources: list[Source] = Field(default_factory=list)

    def cells(self) -> list[Task]:
        axes = enumerate(self.entrants), enumerate(self.models), self.ranks, self.scenarios
        return [
            Task(entrant=e, model=m, scenario=scenario, ranks=ranks)
            for (e, entrant), (m, model), ranks, scenario in product(*axes)
            if FRAMEWORKS[entrant.framework].only_head in (None, model.head)
        ]

    def row_checks(self) -> list[Task]:
        """On each entrant's first model."""
        first = {task.entrant: task.model for task in reversed(self.cells())}
        return [
            Task(entrant=entrant, model=model, scenario=scenario, ranks=ranks)
            for entrant, model in sorted(first.items())
            for scenario, ranks in ((ODD_ROWS, 2), (OUT_OF_MEMORY, 1))
            if ranks in self.ranks
            and not self.all_models
            and (scenario == ODD_ROWS or FRAMEWORKS[self.entrants[entrant].framework].retries)
        ]


class Cell(Frozen):
    """Errors are relative L2 distances from the oracle. Rows are counted over the epoch."""

    kind: Literal["cell"] = "cell"
    task: Task
    status: Literal["ok", "skipped", "crash", "timeout"] = "ok"
    verdict: Literal["pass", "fail", "inconclusive"] | None = None
    cause: str | None = None
    explanation: str = ""
    error: float | None = None
    surviving_error: float | None = None
    tolerance_used: float | None = None
    worst_parameter: str | None = None
    worst_error: float | None = None
    dropped: int | None = None
    repeated: int | None = None
    carried: int = 0
    effective_batch: int | None = None
    workaround: str | None = None
    workaround_error: float | None = None
    # With make_exact, where that applies.
    exact_verdict: Literal["pass", "fail", "refused"] | None = None
    exact_error: float | None = None
    exact_note: str = ""


class TinyModel(Frozen):
    """What a version of transformers made of a model."""

    kind: Literal["tiny_model"] = "tiny_model"
    model: int
    transformers: str
    architecture: str
    settings: dict[str, Any]


_Record = Annotated[Cell | TinyModel | Resumed | Footer, Field(discriminator="kind")]
_RECORD: TypeAdapter[_Record] = TypeAdapter(_Record)


@dataclass(frozen=True)
class Survey:
    header: Header
    cells: dict[Task, Cell]
    tiny: dict[tuple[int, str], TinyModel]
    seconds: float | None  # None if it was stopped or resumed

    def tiny_of(self, task: Task) -> TinyModel | None:
        version = self.header.entrants[task.entrant].versions.get("transformers", "")
        return self.tiny.get((task.model, version))


def load(folder: Path) -> Survey:
    """Of two records of one cell, the later is from --resume and counts."""
    header, records = store.read(folder, Header, _RECORD)
    ends = [each for each in records if isinstance(each, Footer | Resumed)]
    return Survey(
        header,
        {each.task: each for each in records if isinstance(each, Cell)},
        {(e.model, e.transformers): e for e in records if isinstance(e, TinyModel)},
        ends[0].seconds if len(ends) == 1 and isinstance(ends[0], Footer) else None,
    )
