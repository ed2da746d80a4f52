"""How fast the nodes' network is, so that a report says what it was measured on."""

from functools import partial

import torch
import torch.distributed as dist

from accum_bench.measure.clock import seconds_of
from accum_bench.results.schema import Link, Record
from accum_bench.run.job import Task
from accum_bench.run.worker.context import Context

_BYTES = 2**24


def measure_link(context: Context, task: Task) -> list[Record]:
    exchange = partial(dist.all_reduce, torch.zeros(_BYTES // 4, device=context.device))
    exchange()
    seconds = max(context.gather(seconds_of(exchange, context.device)))
    return [Link(ranks=context.job.ranks, bytes=_BYTES, seconds=seconds)]
