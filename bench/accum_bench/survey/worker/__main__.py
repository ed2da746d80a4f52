"""Works through a job's cells, and writes one line after set-up and one after each."""

import gc
import json
import os
import re
import sys
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch.distributed as dist

from accum_bench.frameworks.catalogue import FRAMEWORKS
from accum_bench.frameworks.harness import RANKS
from accum_bench.process.job_files import JOB_FILE, write_progress
from accum_bench.process.parent_watch import exit_with_the_supervisor
from accum_bench.survey.catalogue import SCENARIOS
from accum_bench.survey.worker.cells import Cell, Fields, account_for_rows, driver_of
from accum_bench.survey.worker.observation import FrameworkError, side_group
from accum_bench.survey.worker.reference import Reference
from accum_impls.bench_api import quote


def main(folder: Path) -> None:
    exit_with_the_supervisor()
    job = json.loads((folder / JOB_FILE).read_bytes())

    def write(line: Fields) -> None:
        if os.environ["RANK"] == "0":
            write_progress(folder, json.dumps(line, default=str))

    if RANKS > 1:
        dist.init_process_group("gloo")
        side_group()
    driver_of(job["framework"], {})
    write({})
    for task in job["tasks"]:
        gc.freeze()  # the frameworks collect garbage often, and imports make that slow
        write(_fields(job["framework"], task))
        gc.collect()


def _fields(framework: str, task: dict[str, Any]) -> Fields:
    reference = _reference(json.dumps(task["model"]))
    if isinstance(reference, str):
        return {"status": "skipped", "explanation": reference}
    options, scenario = dict(FRAMEWORKS[framework].variants)[task["variant"]], task["scenario"]
    built = {"architecture": type(reference.model).__name__, "settings": reference.settings}
    try:
        if scenario not in SCENARIOS:
            return account_for_rows(driver_of(framework, options), reference, scenario)
        return built | Cell(framework, options, reference, scenario).fields()
    except FrameworkError as error:
        return built | {"status": "crash", "explanation": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "skipped", "explanation": f"The oracle cannot run it: {_said(error)}"}


@lru_cache(maxsize=1)
def _reference(model: str) -> Reference | str:
    try:
        return Reference(*json.loads(model))
    except Exception as error:  # each architecture has its own ways to refuse a tiny config
        traceback.print_exc()
        return f"No tiny model of it runs: {_said(error)}"


def _said(error: Exception) -> str:
    return re.sub(r" \(\w+\.py, line \d+\)$", "", quote(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
