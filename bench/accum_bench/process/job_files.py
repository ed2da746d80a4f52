"""The files through which a job's ranks report. They need only the standard library."""

import os
import time
from pathlib import Path

JOB_FILE = "job.json"
PROGRESS_FILE = "progress.jsonl"


def write_progress(folder: Path, line: str) -> None:
    with (folder / PROGRESS_FILE).open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def write_error(folder: Path, message: str) -> None:
    path = folder / f"error-{time.time_ns():020}-{os.environ['RANK']}"
    path.write_text(message, encoding="utf-8", errors="replace")


def errors_in(folder: Path) -> list[str]:
    """In the order of time."""
    paths = sorted(folder.glob("error-*"))
    return list(filter(None, (path.read_text("utf-8", errors="replace") for path in paths)))
