"""Runs a job's tasks in order. Any error ends the launch; the sweep starts a fresh one."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from accum_bench.process.job_files import JOB_FILE, write_error, write_progress
from accum_bench.process.parent_watch import exit_with_the_supervisor
from accum_bench.results.schema import Notice, Record, Source, Stage
from accum_bench.run.job import Job, Progress, Task
from accum_bench.run.worker import checks, link, measurements, skew, training
from accum_bench.run.worker.context import Context
from accum_bench.user_code.inputs import Recorder, recorded
from accum_impls.bench_api import quote

STAGES: dict[Stage, Callable[[Context, Task], list[Record]]] = {
    "link": link.measure_link,
    "oracle": checks.compute_oracle,
    "baseline": checks.compute_baseline,
    "skew": skew.study_skew,
    "logic": checks.check_logic,
    "rounding": checks.check_rounding,
    "warm_up": measurements.warm_up,
    "timing": measurements.time_step,
    "memory": measurements.measure_memory,
    "reference": training.train_the_reference,
    "training": training.train,
}


def main(folder: Path) -> None:
    job = Job.model_validate_json((folder / JOB_FILE).read_bytes())
    exit_with_the_supervisor()
    try:
        os.chdir(job.users_folder)  # their code may read files by relative paths
        with recorded(folder, job.runs_users_code) as recorder:
            _work(job, folder, recorder)
    except Exception as error:
        traceback.print_exc()
        write_error(folder, quote(error))
        os._exit(1)  # an orderly exit could wait for a collective that never completes


def _work(job: Job, folder: Path, recorder: Recorder) -> None:
    on_gpu = job.device == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        device_id=device if on_gpu else None,
        # The sweep's own timeout comes first, and is reported as one.
        timeout=timedelta(seconds=2 * job.timeout + 600),
    )
    workload = job.configurations[job.tasks[0].configuration].workload
    context = Context(job, device)
    tasks = (partial(STAGES[task.stage], context, task) for task in job.tasks)
    for work in (partial(context.set_up), *tasks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "causal_lm")
            records: list[Record] = work()
        messages = (str(warning.message) for warning in caught)
        records += [Notice(workload=workload, message=m) for m in messages if "causal_lm" in m]
        read = _read_on_all_ranks(context, recorder) if job.runs_users_code else []
        if job.is_first_node and os.environ["LOCAL_RANK"] == "0":
            write_progress(folder, Progress(records=records, sources=read).model_dump_json())
        dist.barrier()  # so that a failure always belongs to the first task without a line
    dist.destroy_process_group()


def _read_on_all_ranks(context: Context, recorder: Recorder) -> list[Source]:
    """The first node's come first, since only their paths can be looked up again."""
    own = recorder.take(context.job.users_folder)
    if not context.job.is_first_node:
        own = [each.model_copy(update={"path": ""}) for each in own]
    return sorted((each for rank in context.gather(own) for each in rank), key=lambda e: not e.path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
