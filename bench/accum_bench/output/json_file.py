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
_ANSWER_KEYS = (
    {"verdict", "cause", "explanation", "worst_parameters"},  # verify and audit
    {"micro_batch_sizes", "peak_mib", "step_ms"},  # plan
    {"rows", "supervised_tokens", "rows_truncated"},  # data
)
_LARGEST_ANSWER = 2**24


def require_writable(json_file: Path | None) -> None:
    """Before the work, so that neither its answer nor a file of the user's is lost."""
    if json_file is None:
        return
    if json_file.is_dir():
        raise InputError(f"--json: {json_file} is a folder.")
    nearest = next(each for each in (json_file, *json_file.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == json_file or nearest.is_dir()):
        raise InputError(f"--json: {json_file} cannot be written.")
    if json_file.is_file() and not _is_replaceable(json_file):
        raise InputError(
            f"--json: {json_file} exists and is not an earlier answer of accum-bench. Name another "
            "file, or delete that one."
        )


def write_json(json_file: Path | None, answer: dict[str, Any]) -> None:
    if json_file is not None:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_bytes(_as_bytes(answer))


def _is_replaceable(json_file: Path) -> bool:
    """An empty file, as mktemp makes one, or an answer in the form in which it was written."""
    with json_file.open("rb") as file:
        content = file.read(_LARGEST_ANSWER)
    try:
        answer = json.loads(content)
    except (ValueError, RecursionError):
        return not content
    is_answer = isinstance(answer, dict) and any(keys <= answer.keys() for keys in _ANSWER_KEYS)
    return is_answer and content == _as_bytes(answer)


def _as_bytes(answer: dict[str, Any]) -> bytes:
    return json.dumps(answer, indent=2).encode() + b"\n"
