"""How a verdict leaves the program: as an exit status, and as JSON."""

import json
import os
from pathlib import Path
from typing import Any

from accum_bench.errors import ExitStatus, InputError

STATUSES = {
    "pass": ExitStatus.DONE,
    "fail": ExitStatus.CHECK_FAILED,
    "inconclusive": ExitStatus.INCONCLUSIVE,
}


def require_writable(json_file: Path | None) -> None:
    """Before the work, so that its answer is not lost."""
    if json_file is None:
        return
    if json_file.is_dir():
        raise InputError(f"--json: {json_file} is a folder.")
    nearest = next(each for each in (json_file, *json_file.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == json_file or nearest.is_dir()):
        raise InputError(f"--json: {json_file} cannot be written.")


def write_json(json_file: Path | None, answer: dict[str, Any]) -> None:
    if json_file is not None:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(json.dumps(answer, indent=2) + "\n", encoding="utf-8")
