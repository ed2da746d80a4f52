"""What a report opens with, and what its command prints and exits with."""

from dataclasses import dataclass

from accum_bench.errors import ExitStatus


@dataclass(frozen=True)
class Answer:
    title: str
    model: str
    winner: int | None  # its position in the summary
    headline: str
    code: str | None
    findings: list[str]


@dataclass(frozen=True)
class Report:
    answers: list[Answer]
    outcome: tuple[ExitStatus, str]
