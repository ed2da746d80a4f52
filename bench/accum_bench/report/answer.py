"""What a report opens with, and what its command prints and exits with."""

from dataclasses import dataclass, field

from accum_bench.errors import ExitStatus


@dataclass(frozen=True)
class Answer:
    title: str
    model: str
    winner: int | None  # its position in the summary
    headline: str
    code: str | None
    findings: list[str]
    trainer_code: str | None = None
    further_code: dict[str, str] = field(default_factory=dict)  # by its title
    training_in_short: str = ""
    training: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    answers: list[Answer]
    outcome: tuple[ExitStatus, str]
